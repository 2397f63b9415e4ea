#pragma once

#include <shardlib/core/pack.hpp>

#include <cstdint>
#include <type_traits>

namespace shardlib {

/// Max and min give NaN if any contribution is NaN, except under `Native`.
enum class ReduceOp : std::uint8_t { sum, max, min };

namespace detail {

/// Where each rank's contribution lies: listed one by one, or else in equal slots, apart from this
/// rank's own.
struct Contributions {
  int count = 0;
  void const* const* listed = nullptr;
  std::byte const* slots = nullptr;
  std::size_t slot_bytes = 0;
  int own_rank = -1;
  void const* own = nullptr;

  SHARDLIB_INLINE void const* operator[](int rank) const {
    if (listed != nullptr) return listed[rank];
    return rank == own_rank ? own : slots + static_cast<std::size_t>(rank) * slot_bytes;
  }
};

/// out (+)= the sum of weight * contribution, added in fp32 one rank at a time.
template <DType In, DType Out>
struct FoldSum {
  Contributions in;
  void* out;
  /// One for each contribution, or null for ones. A contribution of weight zero is not read.
  float const* weights;
  bool accumulate;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return in.listed == nullptr && in.slot_bytes % access_bytes == 0 &&
           are_aligned(in.slots, in.own, out);
  }
  [[nodiscard]] SHARDLIB_INLINE static constexpr bool is_16_bit() {
    return In != DType::float32 && Out != DType::float32;
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    Pack sum = accumulate ? Pack::template load<Out>(out, i) : Pack{0};
    for (int rank = 0; rank < in.count; ++rank) {
      if (weights == nullptr) {
        sum = sum + Pack::template load<In>(in[rank], i);
      } else if (weights[rank] != 0) {
        sum = sum + Pack::template load<In>(in[rank], i) * weights[rank];
      }
    }
    sum.template store<Out>(out, i);
  }
};

/// The same fold for every other dtype and operation, one element at a time.
template <class In, class Out>
struct FoldElements {
  using Value = std::conditional_t<TrainingFloat<In>, float, In>;

  Contributions in;
  Out* out;
  ReduceOp op;
  bool accumulate;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    Value result = accumulate ? combine(load(out, i), contribution(0, i)) : contribution(0, i);
    for (int rank = 1; rank < in.count; ++rank) result = combine(result, contribution(rank, i));
    if constexpr (TrainingFloat<Out>) {
      ScalarPack{result}.store(out, i);
    } else {
      out[i] = result;
    }
  }

 private:
  template <class T>
  SHARDLIB_INLINE static Value load(T const* data, Index i) {
    if constexpr (TrainingFloat<T>) {
      return ScalarPack::load(data, i).sum();
    } else {
      return data[i];
    }
  }

  [[nodiscard]] SHARDLIB_INLINE Value contribution(int rank, Index i) const {
    return load(static_cast<In const*>(in[rank]), i);
  }

  [[nodiscard]] SHARDLIB_INLINE Value combine(Value a, Value b) const {
    if (op == ReduceOp::sum) return add(a, b);
    if constexpr (std::is_floating_point_v<Value>) {
      if (is_nan(a) || is_nan(b)) return is_nan(a) ? a : b;
    }
    return (op == ReduceOp::max ? a < b : b < a) ? b : a;
  }

  SHARDLIB_INLINE static Value add(Value a, Value b) {
    if constexpr (std::is_same_v<Value, bool>) {
      return a || b;
    } else if constexpr (std::is_integral_v<Value>) {  // wraps, as NCCL's and MPI's sums do
      return static_cast<Value>(static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b));
    } else {
      return a + b;
    }
  }

  SHARDLIB_INLINE static bool is_nan(double value) {
    return (bit_cast<std::uint64_t>(value) << 1) > (std::uint64_t{0x7ff} << 53);
  }
};

}  // namespace detail
}  // namespace shardlib
