#pragma once

#include <shardlib/core/pack.hpp>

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

  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE float block(Index first) const {
    if (is_used != nullptr && *is_used == 0) return 0;
    if (is_summed) return static_cast<float const*>(values.data)[first / block_size];
    if (norm == Norm::max) return largest_magnitude<Pack>(values, first, block_size);
    if (norm == Norm::l1) return sum_block<Pack>(Magnitudes{values}, first);
    // With a constant dtype, the usual block's loads can all be in flight together.
    if (values.dtype == DType::float32) return sum_block<Pack>(Squares{{values.data}}, first);
    return sum_block<Pack>(Squares{values}, first);
  }

  /// The same for up to a block, of any alignment.
  [[nodiscard]] SHARDLIB_HOST_DEVICE float short_block(Index first, Index count) const {
    if (is_used != nullptr && *is_used == 0) return 0;
    if (is_summed) return static_cast<float const*>(values.data)[first / block_size];
    if (norm == Norm::max)
      return largest_magnitude<ScalarPack>(values, first, count < block_size ? count : block_size);
    return norm == Norm::l1 ? sum_short_block(Magnitudes{values}, first, count)
                            : sum_short_block(Squares{values}, first, count);
  }
};

}  // namespace detail
}  // namespace shardlib
