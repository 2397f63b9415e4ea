#pragma once

#include <shardlib/core/lane_group.hpp>

#include <cstdint>
#include <string_view>

namespace shardlib {

/// PyTorch's `norm_type` of 1, 2 and infinity.
enum class Norm : std::uint8_t { l1, l2, max };

/// The enumerator's name, in static storage.
constexpr std::string_view to_string(Norm norm) {
  return norm == Norm::l1 ? "l1" : norm == Norm::l2 ? "l2" : "max";
}

namespace detail {

struct Squares {
  FloatArray values;

  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE Pack term(Index i) const {
    Pack const value = Pack::load(values, i);
    return value * value;
  }
};

struct Magnitudes {
  FloatArray values;

  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE Pack term(Index i) const {
    return Pack::load(values, i).larger_magnitude(0);
  }
};

/// What each block of an array gives to a norm: a sum of terms, or for `max` the largest.
struct NormBlocks {
  FloatArray values;
  Norm norm = Norm::l2;
  /// If set and zero, the values are not read.
  std::uint8_t const* is_used = nullptr;
  /// The array has one float for each block, which is what that block gives.
  bool is_summed = false;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(values.data); }

  /// Calls `add` with what each block of these elements gives.
  template <class Pack, class Add>
  SHARDLIB_INLINE void blocks(Range part, Add const& add) const {
    if (is_used != nullptr && *is_used == 0) return;
    if (is_summed || norm == Norm::max) {
      for (Index i = part.begin; i < part.end; i += block_size) {
        add(is_summed ? static_cast<float const*>(values.data)[i / block_size]
                      : largest_magnitude<Pack>(values, i, block_length(i, part.end)));
      }
      return;
    }
    if (norm == Norm::l1) return sum_each_block<Pack>(Magnitudes{values}, part, add);
    if constexpr (Pack::width > 1) {
      // With a constant dtype, the usual blocks' loads can all be in flight together.
      if (values.dtype == DType::float32)
        return sum_each_block<Pack>(Squares{{values.data}}, part, add);
      if (is_gpu_pack<Pack> && values.dtype == DType::bfloat16)
        return sum_each_block<Pack>(Squares{{values.data, DType::bfloat16}}, part, add);
    }
    sum_each_block<Pack>(Squares{values}, part, add);
  }
};

}  // namespace detail
}  // namespace shardlib
