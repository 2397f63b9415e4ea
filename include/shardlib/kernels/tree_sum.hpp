#pragma once

#include <shardlib/core/lane_group.hpp>

#include <bit>
#include <cstdint>

namespace shardlib::detail {

/// A stack of packs. A GPU moves its items, since it cannot index its registers.
template <class Pack, int Capacity>
class PackStack {
 public:
  SHARDLIB_INLINE PackStack() {
    if constexpr (is_gpu_pack<Pack>) {
      for (Pack& item : items_) item = Pack{0};
    }
  }

  SHARDLIB_INLINE void push(Pack const& pack) {
    if constexpr (is_gpu_pack<Pack>) {
      SHARDLIB_UNROLL
      for (int i = Capacity - 1; i > 0; --i) items_[i] = items_[i - 1];
      items_[0] = pack;
    } else {
      items_[depth_++] = pack;
    }
  }

  SHARDLIB_INLINE Pack pop() {
    if constexpr (is_gpu_pack<Pack>) {
      Pack const top = items_[0];
      SHARDLIB_UNROLL
      for (int i = 1; i < Capacity; ++i) items_[i - 1] = items_[i];
      return top;
    } else {
      return items_[--depth_];
    }
  }

 private:
  Pack items_[Capacity];
  int depth_ = 0;
};

/// out (+)= the sum of fp32 terms by a balanced binary tree, in one pass. No zero starts the sum,
/// so a subtree has the same bits, its zeros' signs included, wherever it is added up.
struct TreeSum {
  static constexpr int most_terms = 64;
  static constexpr int most_levels = std::countr_zero(unsigned{most_terms}) + 1;

  FloatArray out;
  bool accumulate = false;
  int count = 0;
  bool are_terms_aligned = true;
  float const* terms[most_terms]{};
  /// The tree in postfix form: after each term, the last two sums are added this many times.
  std::uint8_t additions[most_terms]{};

  void push(float const* term) {
    are_terms_aligned = are_terms_aligned && are_aligned(term);
    terms[count++] = term;
  }
  void add_last_two() { ++additions[count - 1]; }

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return are_terms_aligned && are_aligned(out.data);
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    PackStack<Pack, most_levels> waiting;
    Pack sum = Pack::load(terms[0], i);
    SHARDLIB_NO_UNROLL
    for (int term = 1; term < count; ++term) {
      waiting.push(sum);
      sum = Pack::load(terms[term], i);
      SHARDLIB_NO_UNROLL
      for (int left = additions[term]; left > 0; --left) sum = waiting.pop() + sum;
    }
    if (accumulate) sum = Pack::load(out, i) + sum;
    sum.store(out, i);
  }
};

}  // namespace shardlib::detail
