#pragma once

#include <shardlib/core/pack.hpp>

namespace shardlib::detail {

/// to = from * factor, between any two training dtypes or in place.
struct Convert {
  FloatArray from;
  FloatArray to;
  /// In the kernel's memory, so that the host need not know it. Null for a plain cast.
  float const* factor = nullptr;
  /// As many elements that are converted next, if any. A CPU fetches them meanwhile, since its own
  /// prefetching takes a while to find a new row, and this loop is too long to run ahead of it.
  void const* upcoming = nullptr;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(from.data, to.data); }
  [[nodiscard]] SHARDLIB_INLINE bool is_16_bit() const {
    return from.is_16_bit() && to.is_16_bit();
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    if (factor == nullptr) return Pack::load(from, i).store(to, i);
    // A factor of zero drops a contribution, even one that is NaN.
    (*factor == 0 ? Pack{0} : Pack::load(from, i) * *factor).store(to, i);
  }

  [[nodiscard]] bool is_usual() const {
    return factor == nullptr && from.dtype == DType::float32 && to.dtype == DType::bfloat16;
  }

  /// `apply` over a range, for CPUs. Constant dtypes leave a loop with no branch.
  template <class Pack>
  __attribute__((always_inline)) void apply_usual(Index begin, Index end) const {
    Convert const usual{{from.data, DType::float32}, {to.data, DType::bfloat16}};
    auto const* const next = static_cast<float const*>(upcoming != nullptr ? upcoming : from.data);
    for (Index i = begin; i < end; i += Pack::width) {
      __builtin_prefetch(next + i);
      usual.apply<Pack>(i);
    }
  }
};

/// to = from, rounded stochastically. See `Pack::store_unbiased`.
struct Narrow {
  float const* from;
  FloatArray to;
  std::uint32_t position;
  std::uint32_t key;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(from, to.data); }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    Pack::load(from, i).store_unbiased(to, i, position, key);
  }
};

/// values *= factor. A factor of one writes nothing.
struct Scale {
  FloatArray values;
  float const* factor;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(values.data); }
  [[nodiscard]] SHARDLIB_INLINE bool is_16_bit() const { return values.is_16_bit(); }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    if (*factor != 1) (Pack::load(values, i) * *factor).store(values, i);
  }
};

/// sum = (sum + term * weight) / divisor. What is not kept, or weighs nothing, is not read.
struct AddWeighted {
  float* sum;
  bool keeps_sum;
  FloatArray term;
  float weight;
  float divisor;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(sum, term.data); }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    Pack total = keeps_sum ? Pack::load(sum, i) : Pack{0};
    if (weight != 0) total = total + Pack::load(term, i) * weight;
    (divisor == 1 ? total : total / divisor).store(sum, i);
  }
};

/// mean = mean * (1 - rate) + value * rate. A rate of zero writes nothing, a rate of one
/// forgets the mean, and a value that equals its mean keeps its bits, even if it is infinite.
struct Blend {
  float* mean;
  FloatArray value;
  float const* rate;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(mean, value.data); }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    if (*rate == 0) return;
    Pack const fresh = Pack::load(value, i);
    Pack const old = *rate == 1 ? fresh : Pack::load(mean, i);
    (old * (1 - *rate) + fresh * *rate).unless_same(old, fresh).store(mean, i);
  }
};

}  // namespace shardlib::detail
