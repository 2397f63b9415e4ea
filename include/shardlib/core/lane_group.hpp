#pragma once

#include <shardlib/core/pack.hpp>
#include <shardlib/core/shape.hpp>

#include <type_traits>

// How neighbouring GPU threads, the lanes of a group, share a row or a block. A pack names its
// group, so one formula serves a group and a CPU's thread, which is a group of one. All lanes run a
// formula's scalar code alike, and it reaches columns only through the functions below.
//
// A group's `Threads` supplies
//
//   size()                  the lanes, a power of two
//   held                    how many of them one caller runs: 1, unless it stands in for a GPU
//   each_lane(f)            calls f(lane) for those
//   of_lane(values, lane)   that lane's one of a `PerLane`; all lanes must ask together
//   sync()                  orders all lanes' earlier accesses to memory before their later ones
//   atomic_add(to, value), atomic_max(to, value)

/// Does for a lambda what `SHARDLIB_INLINE` does for a function.
#define SHARDLIB_INLINE_LAMBDA __attribute__((always_inline))

namespace shardlib::detail {

/// The floats that a lane takes at once. Wider, a warp's loads would leave gaps.
inline constexpr int lane_width = access_bytes / sizeof(float);
/// The lanes that hold a block.
inline constexpr int block_lanes = block_size / lane_width;

template <int Width, class Threads>
using LanePack = Pack<ScalarLanes<Width, Threads>>;

template <class P>
struct GroupOfPack : std::type_identity<OneThread> {};
template <int Width, class Threads>
struct GroupOfPack<LanePack<Width, Threads>> : std::type_identity<Threads> {};

template <class P>
using ThreadsOf = typename GroupOfPack<P>::type;
/// One element, in the same group.
template <class P>
using ScalarOf = LanePack<1, ThreadsOf<P>>;
template <class P>
inline constexpr bool is_gpu_pack = !std::is_same_v<ThreadsOf<P>, OneThread>;

/// A variable that each lane has for itself.
template <class T, class Threads>
struct PerLane {
  T values[Threads::held];

  SHARDLIB_INLINE T& operator[](int lane) { return values[lane % Threads::held]; }
  SHARDLIB_INLINE T const& operator[](int lane) const { return values[lane % Threads::held]; }
};

/// Up to one block of a row, on a CPU's stack.
struct alignas(64) RowBlock {
  float values[block_size];

  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE Pack term(Index i) const {
    return Pack::load(values, i);
  }
};

/// The length of the block that starts at `first`, in a row that ends at `end`.
SHARDLIB_INLINE int block_length(Index first, Index end) {
  return static_cast<int>(end - first < block_size ? end - first : block_size);
}

/// Has one lane write for all. It comes after their earlier accesses, and before their later ones.
template <class Pack, class Write>
SHARDLIB_INLINE void once(Write const& write) {
  using Threads = ThreadsOf<Pack>;
  Threads::sync();
  Threads::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA {
    if (lane == 0) write();
  });
  Threads::sync();
}

/// Applies a formula to whole packs of the columns, lane beside lane, and returns the rest.
template <class Pack, class Formula>
SHARDLIB_INLINE Range apply_to_packs(Range columns, Formula const& formula) {
  using Threads = ThreadsOf<Pack>;
  if constexpr (is_gpu_pack<Pack> && Pack::width == lane_width &&
                requires { formula.is_16_bit(); }) {
    if (formula.is_16_bit())
      return apply_to_packs<LanePack<2 * lane_width, Threads>>(columns, formula);
  }
  Index const end = columns.end - (columns.size() & (Pack::width - 1));
  Threads::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA {
    Index const stride = Index{Threads::size()} * Pack::width;
    SHARDLIB_NO_UNROLL
    for (Index i = columns.begin + Index{lane} * Pack::width; i < end; i += stride)
      formula.template apply<Pack>(i);
  });
  return {end, columns.end};
}

/// Applies a formula to whole packs of the columns, and then to the rest one by one. If all its
/// arrays have 16-bit elements, it may say so with `is_16_bit()`, and a lane takes twice as many.
template <class Pack, class Formula>
SHARDLIB_INLINE void apply_to(Range columns, Formula const& formula) {
  if constexpr (Pack::width > 1) columns = apply_to_packs<Pack>(columns, formula);
  apply_to_packs<ScalarOf<Pack>>(columns, formula);
}

struct Plus {
  template <class Pack>
  SHARDLIB_INLINE Pack operator()(Pack const& a, Pack const& b) const {
    return a + b;
  }
};

struct Larger {
  template <class Pack>
  SHARDLIB_INLINE Pack operator()(Pack const& a, Pack const& b) const {
    return a.max(b);
  }
};

struct LargerMagnitude {
  template <class Pack>
  SHARDLIB_INLINE Pack operator()(Pack const& a, Pack const& b) const {
    return a.larger_magnitude(b);
  }
};

/// Joins the upper half of the lanes to the lower until one is left. All get the result, since
/// `join` commutes.
template <class T, class Threads, class Join>
SHARDLIB_INLINE T fold_lanes(PerLane<T, Threads> own, Join join) {
  if constexpr (!std::is_same_v<Threads, OneThread>) {
    SHARDLIB_UNROLL
    for (int distance = block_lanes / 2; distance > 0; distance /= 2) {
      if (distance >= Threads::size()) continue;
      PerLane<T, Threads> const before = own;
      Threads::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA {
        own[lane] = join(before[lane], Threads::of_lane(before, lane ^ distance));
      });
    }
  }
  return own[0];
}

/// Joins the elements of one pack, in any order.
template <class Lanes, class Join>
SHARDLIB_INLINE float fold_elements(Pack<Lanes> const& pack, Join join) {
  alignas(access_bytes) float elements[Lanes::width];
  pack.store(elements, 0);
  if constexpr (requires { typename Lanes::HalfLanes; }) {
    using Half = Pack<typename Lanes::HalfLanes>;
    return fold_elements(join(Half::load(elements, 0), Half::load(elements, Half::width)), join);
  } else {
    ScalarPack result{elements[0]};
    for (int i = 1; i < Lanes::width; ++i) result = join(result, ScalarPack{elements[i]});
    return result.sum();
  }
}

/// Joins `start` and the `term<Pack>(i)` of the columns. Neither their order may matter to `join`,
/// nor how often one of them comes.
template <class Pack, class Terms, class Join>
SHARDLIB_INLINE float fold_columns(Terms const& terms, Range columns, float start, Join join) {
  using Threads = ThreadsOf<Pack>;
  using One = ScalarOf<Pack>;
  Index const tail = columns.end - (columns.size() & (Pack::width - 1));
  PerLane<One, Threads> own{};
  Threads::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA {
    Index const stride = Index{Threads::size()} * Pack::width;
    Pack packs{start};
    for (Index i = columns.begin + Index{lane} * Pack::width; i < tail; i += stride)
      packs = join(packs, terms.template term<Pack>(i));
    One result{fold_elements(packs, join)};
    if constexpr (Pack::width > 1) {
      SHARDLIB_NO_UNROLL
      for (Index i = tail + lane; i < columns.end; i += Threads::size())
        result = join(result, terms.template term<One>(i));
    }
    own[lane] = result;
  });
  return fold_lanes(own, join).sum();
}

/// An array's elements, as terms.
struct ArrayTerms {
  FloatArray values;

  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE Pack term(Index i) const {
    return Pack::load(values, i);
  }
};

/// The largest magnitude of `count` elements, or a NaN among them.
template <class Pack>
SHARDLIB_INLINE float largest_magnitude(FloatArray values, Index first, Index count) {
  return fold_columns<Pack>(ArrayTerms{values}, {first, first + count}, 0, LargerMagnitude{});
}

/// One level of the tree of `sum_block`: the terms at `first`, `first + Stride` and so on.
template <class Pack, Index Stride, class Terms>
SHARDLIB_INLINE Pack sum_strided(Terms const& terms, Index first) {
  if constexpr (Stride == block_size) {
    return terms.template term<Pack>(first);
  } else {
    return sum_strided<Pack, 2 * Stride>(terms, first) +
           sum_strided<Pack, 2 * Stride>(terms, first + Stride);
  }
}

/// to[i] = the term at `first + i`.
template <class Terms>
struct StoreTerms {
  Terms const& terms;
  Index first;
  float* to;

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    terms.template term<Pack>(first + i).store(to, i);
  }
};

/// The packs that hold `count` values, and then zeros.
struct PaddedTerms {
  float const* values;
  int count;

  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE Pack term(Index i) const {
    return i < count ? Pack::load(values, i) : Pack{0};
  }
};

template <class Pack, class Terms>
SHARDLIB_INLINE float sum_block_in_thread(Terms const& terms, Index first, int count) {
  RowBlock block;
  if constexpr (Pack::width > 1) {
    if (count == block_size) return sum_strided<Pack, Pack::width>(terms, first).sum();
    Pack{0}.store(block.values, count - count % Pack::width);
    apply_to<Pack>({0, count}, StoreTerms<Terms>{terms, first, block.values});
    return sum_strided<Pack, Pack::width>(PaddedTerms{block.values, count}, 0).sum();
  } else {  // loops, which spare compiling 64 terms
    for (int i = 0; i < block_size; ++i)
      block.values[i] = i < count ? terms.template term<Pack>(first + i).sum() : 0;
    for (int half = block_size / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i)
        block.values[i] = ieee::add(block.values[i], block.values[i + half]);
    }
    return block.values[0];
  }
}

template <class Pack, class Terms>
SHARDLIB_INLINE float sum_block_in_lanes(Terms const& terms, Index first, int count) {
  using Threads = ThreadsOf<Pack>;
  if constexpr (Pack::width > 1) {
    if (count % Pack::width != 0) return sum_block_in_lanes<ScalarOf<Pack>>(terms, first, count);
  }
  PerLane<Pack, Threads> own{};
  Threads::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA {
    if constexpr (Pack::width > 1) {
      int const i = lane * Pack::width;
      own[lane] = i < count ? terms.template term<Pack>(first + i) : Pack{0};
    } else {
      // Its four terms are the tree's first two levels: (0 + 2) + (1 + 3).
      Pack older{0};
      Pack newer{0};
      SHARDLIB_NO_UNROLL
      for (int i = lane; i < count; i += Threads::size()) {
        Pack const sum = older + terms.template term<Pack>(first + i);
        older = newer;
        newer = sum;
      }
      own[lane] = older + newer;
    }
  });
  return fold_lanes(own, Plus{}).sum();
}

/// Sums up to 64 terms by adding the upper half to the lower until one is left. Missing terms are
/// zero, and a group needs a lane for each four of the others. Every pack and group gives the same
/// bits, but for the sign of a zero, which adding the result to +0 drops.
template <class Pack, class Terms>
SHARDLIB_INLINE float sum_block(Terms const& terms, Index first, int count) {
  if constexpr (is_gpu_pack<Pack>) {
    return sum_block_in_lanes<Pack>(terms, first, count);
  } else {
    return sum_block_in_thread<Pack>(terms, first, count);
  }
}

/// Calls `use` with each `sum_block` of the columns, in order. A group, of `block_lanes`, first
/// loads several blocks, since nothing is in flight while its lanes exchange their sums.
template <class Pack, class Terms, class Use>
SHARDLIB_INLINE void sum_each_block(Terms const& terms, Range columns, Use const& use) {
  using Threads = ThreadsOf<Pack>;
  Index i = columns.begin;
  if constexpr (is_gpu_pack<Pack> && Pack::width > 1) {
    constexpr int ahead = 4;
    SHARDLIB_NO_UNROLL
    for (; i + ahead * block_size <= columns.end; i += ahead * block_size) {
      PerLane<Pack, Threads> own[ahead]{};
      Threads::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA {
        SHARDLIB_UNROLL
        for (int k = 0; k < ahead; ++k)
          own[k][lane] = terms.template term<Pack>(i + k * block_size + Index{lane} * Pack::width);
      });
      SHARDLIB_UNROLL
      for (auto const& block : own) use(fold_lanes(block, Plus{}).sum());
    }
  }
  SHARDLIB_NO_UNROLL
  for (; i < columns.end; i += block_size)
    use(sum_block<Pack>(terms, i, block_length(i, columns.end)));
}

}  // namespace shardlib::detail
