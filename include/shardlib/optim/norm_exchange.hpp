#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/core/exact_sum.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/kernels/norm.hpp>

namespace shardlib::detail {

/// What each rank gives to the max norm's exchange.
struct LargestTerm {
  std::int64_t bits;
  std::int64_t check;
};

/// A check keeps this many bits, so that the sum of a million ranks' cannot overflow.
inline constexpr std::int64_t check_mask = (std::int64_t{1} << 40) - 1;

/// The word after the bins holds the largest term, which a sum has no use for, so the check takes
/// it.
struct PutCheck {
  std::int64_t check;
  ExactSum* blocks;
  /// Only the max norm exchanges terms, so for the others this is null.
  LargestTerm* own;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (own != nullptr) *own = {blocks->largest, check};
    blocks->largest = check;
  }
};

/// A source's part of a norm, over all ranks.
struct SharedNorm {
  /// The sum of the terms, or the largest.
  double value;
  bool ranks_differ;
};

struct FinishNorm {
  ExactSum const* blocks;
  /// Only the max norm exchanges terms, so for the others this is null.
  LargestTerm const* terms;
  int ranks;
  SharedNorm* result;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    LargestTerm all{0, terms == nullptr ? blocks->largest : 0};
    for (int rank = 0; terms != nullptr && rank < ranks; ++rank) {
      all = {terms[rank].bits > all.bits ? terms[rank].bits : all.bits,
             all.check + terms[rank].check};
    }
    *result = {
        terms == nullptr ? blocks->value() : bit_cast<float>(static_cast<std::uint32_t>(all.bits)),
        (all.check & check_mask) != 0};
  }
};

/// Combines the ranks' parts of a norm. The same collective finds out whether they have made the
/// same calls: see Note [Balance].
template <class Place>
class NormExchange {
 public:
  explicit NormExchange(Group<Place> const& group)
      : group_{group},
        terms_{local_buffer<LargestTerm>(group, group.size())},
        result_{local_buffer<SharedNorm>(group, 1)} {}

  /// Collective. It uses `blocks` up. Ranks must also have the same `label` and `settings`.
  SharedNorm const* share(ExactSum* blocks, Norm norm, std::string_view label,
                          std::uint64_t settings, StreamRef<Place> stream) const {
    Lineage const& lineage = group_.lineage();
    std::uint64_t const check =
        lineage.balance() + lineage.share_of(mix(hash_text(label), settings));
    LargestTerm* const terms = norm == Norm::max ? terms_.data() : nullptr;
    LargestTerm* const own = terms == nullptr ? nullptr : terms + group_.rank();
    shardlib::for_each(stream, 1,
                       PutCheck{static_cast<std::int64_t>(check & check_mask), blocks, own});
    if (terms == nullptr) {
      auto const words = words_of(blocks, 1);
      group_.all_reduce(words, words, {.label = label}, stream);
    } else {
      group_.all_gather(words_of(own, 1), words_of(terms, group_.size()), stream, label);
    }
    shardlib::for_each(stream, 1, FinishNorm{blocks, terms, group_.size(), result_.data()});
    return result_.data();
  }

 private:
  template <class T>
  static std::span<std::int64_t> words_of(T* data, int count) {
    return {reinterpret_cast<std::int64_t*>(data),
            static_cast<std::size_t>(count) * sizeof(T) / sizeof(std::int64_t)};
  }

  Group<Place> group_;
  Buffer<LargestTerm, Place> terms_;
  Buffer<SharedNorm, Place> result_;
};

}  // namespace shardlib::detail
