#pragma once

#include <shardlib/core/random.hpp>
#include <shardlib/device/loops.hpp>
#include <shardlib/tensor/shard.hpp>

#include <concepts>
#include <type_traits>

namespace shardlib {

/// Gives an element its first value from the tensor's key and the element's row-major position in
/// the whole tensor, so the values never depend on the sharding. For a GPU, the call operator is
/// `SHARDLIB_HOST_DEVICE`.
template <class Op>
concept InitOp =
    std::is_trivially_copyable_v<Op> && requires(Op const& op, RandomKey key, Index i) {
      { op(key, i) } -> std::convertible_to<float>;
    };

/// The library's own models of `InitOp`.
namespace init {

/// Leaves the memory as it is.
struct Empty {
  /// Only the concept needs this. It is never called.
  SHARDLIB_HOST_DEVICE int operator()(RandomKey /*key*/, Index /*i*/) const { return 0; }
};

/// Clears the memory, with no kernel of its own.
struct Zeros {
  /// Ignores the key and the position.
  SHARDLIB_HOST_DEVICE int operator()(RandomKey /*key*/, Index /*i*/) const { return 0; }
};

/// 1 in every element, of any dtype.
struct Ones {
  /// Ignores the key and the position.
  SHARDLIB_HOST_DEVICE int operator()(RandomKey /*key*/, Index /*i*/) const { return 1; }
};

/// One value in every element.
struct Full {
  double value = 0;  ///< Converted to the tensor's dtype, through float for bf16 and fp16.
  /// Ignores the key and the position.
  SHARDLIB_HOST_DEVICE double operator()(RandomKey /*key*/, Index /*i*/) const { return value; }
};

/// Random in [low, high), in 2^24 even steps. Rounding to the tensor's dtype may reach `high`.
struct Uniform {
  /// @{
  /// The bounds, which are not checked.
  double low = 0;
  double high = 1;
  /// @}
  /// Depends on the key and the position alone.
  SHARDLIB_HOST_DEVICE double operator()(RandomKey key, Index i) const {
    return low + (high - low) * key.uniform(i);
  }
};

/// Gaussian, from `RandomKey::normal`. It is not truncated.
struct Normal {
  /// @{
  /// The distribution's parameters, before values are rounded to the tensor's dtype.
  double mean = 0;
  double stddev = 1;
  /// @}
  /// Depends on the key and the position alone.
  SHARDLIB_HOST_DEVICE double operator()(RandomKey key, Index i) const {
    return mean + stddev * key.normal(i);
  }
};

}  // namespace init

namespace detail {

template <class Op>
constexpr bool check_init_op() {
  static_assert(InitOp<Op>,
                "shardlib: an init op must be trivially copyable and have `operator()(RandomKey, "
                "Index) const` that returns a number; see init::Normal for a model");
  return true;
}

template <class T, class Op>
struct InitElement {
  T* data;
  Op op;
  RandomKey key;
  Shape shape;
  Box box;
  Index first;
  /// The shard's position in the tensor if it is one run of it, which spares the divisions; or -1.
  Index run_start;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    auto const value = op(key, run_start >= 0 ? run_start + i : box.global_index(shape, first + i));
    if constexpr (TrainingFloat<T>) {
      ScalarPack{static_cast<float>(value)}.store(data, i);
    } else {
      data[i] = static_cast<T>(value);
    }
  }
};

/// @pre The shard holds elements of type `T`.
template <class T, class Op, class Stream>
void initialise(Shard const& shard, Op const& op, std::uint64_t seed, Stream const& stream) {
  static_assert(check_init_op<Op>());
  if constexpr (std::is_same_v<Op, init::Zeros>) {
    Stream::Place::zero(shard.data, bytes_of(shard.part.size(), shard.dtype), stream);
  } else if constexpr (!std::is_same_v<Op, init::Empty>) {
    if (shard.part.empty()) return;
    Shape const& shape = shard.tensor->shape;
    bool const is_run = run_length(shard.box, shape) == shard.box.numel();
    Index const run_start = is_run ? shard.box.global_index(shape, shard.part.begin) : -1;
    shardlib::for_each(
        stream, shard.part.size(),
        InitElement<T, Op>{static_cast<T*>(shard.data), op, RandomKey{seed, shard.tensor->name},
                           shape, shard.box, shard.part.begin, run_start});
  }
}

}  // namespace detail
}  // namespace shardlib
