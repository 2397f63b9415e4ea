#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/core/exact_sum.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/kernels/norm.hpp>

namespace shardlib::detail {

/// A rank's say in whether the host lets the GPU run dry after a step. Over all ranks, each is true
/// if any rank's is.
struct Votes {
  /// It wants all ranks to pause as soon as they can.
  bool pauses;
  /// It will queue the next step's passes before it reads these votes.
  bool runs_on;
};

/// What travels beside a rank's part of a norm, and is summed over all ranks.
struct NormRider {
  /// A check keeps this many bits, so that the sum of a million ranks' cannot overflow.
  static constexpr std::int64_t check_mask = (std::int64_t{1} << 40) - 1;

  std::int64_t check;
  std::int64_t pausing;
  std::int64_t running_on;
};

/// What each rank gives to the exchange of a sum, and to that of the max norm.
/// @{
struct SummedTerms {
  ExactSum blocks;
  NormRider rider;
};

struct LargestTerm {
  std::int64_t bits;
  NormRider rider;
};
/// @}

/// Writes this rank's message, of which one form is null.
struct OfferNorm {
  ExactSum const* blocks;
  NormRider rider;
  SummedTerms* summed;
  LargestTerm* largest;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (summed != nullptr) *summed = {*blocks, rider};
    if (largest != nullptr) *largest = {blocks->largest, rider};
  }
};

/// A source's part of a norm, over all ranks.
struct SharedNorm {
  /// The sum of the terms, or the largest.
  double value;
  bool ranks_differ;
  Votes votes;
};

struct FinishNorm {
  /// Either the sum of the ranks' messages, or else each rank's.
  SummedTerms const* summed;
  LargestTerm const* terms;
  int ranks;
  SharedNorm* result;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (summed != nullptr) return finish(summed->blocks.value(), summed->rider);
    std::int64_t largest = 0;
    NormRider all{};
    for (int rank = 0; rank < ranks; ++rank) {
      auto const [bits, rider] = terms[rank];
      largest = bits > largest ? bits : largest;
      all = {all.check + rider.check, all.pausing + rider.pausing,
             all.running_on + rider.running_on};
    }
    finish(bit_cast<float>(static_cast<std::uint32_t>(largest)), all);
  }

  SHARDLIB_HOST_DEVICE void finish(double value, NormRider const& all) const {
    *result = {
        value, (all.check & NormRider::check_mask) != 0, {all.pausing != 0, all.running_on != 0}};
  }
};

/// Combines the ranks' parts of a norm. The same collective finds out whether they have made the
/// same calls, as Note [Balance] says, and counts their votes.
template <class Place>
class NormExchange {
 public:
  explicit NormExchange(Group<Place> const& group)
      : group_{group},
        summed_{local_buffer<SummedTerms>(group, 1)},
        terms_{local_buffer<LargestTerm>(group, group.size())},
        result_{local_buffer<SharedNorm>(group, 1)} {}

  /// Collective. Ranks must have the same `label` and `settings`.
  SharedNorm const* share(ExactSum const* blocks, Norm norm, std::string_view label,
                          std::uint64_t settings, Votes votes, StreamRef<Place> stream) const {
    Lineage const& lineage = group_.lineage();
    std::uint64_t const check =
        lineage.balance() + lineage.share_of(mix(hash_text(label), settings));
    NormRider const rider{static_cast<std::int64_t>(check & NormRider::check_mask),
                          votes.pauses ? 1 : 0, votes.runs_on ? 1 : 0};
    SummedTerms* const summed = norm == Norm::max ? nullptr : summed_.data();
    LargestTerm* const own = norm == Norm::max ? terms_.data() + group_.rank() : nullptr;
    shardlib::for_each(stream, 1, OfferNorm{blocks, rider, summed, own});
    if (summed != nullptr) {
      auto const words = words_of(summed, 1);
      group_.all_reduce(words, words, {.label = label}, stream);
    } else {
      group_.all_gather(words_of(own, 1), words_of(terms_.data(), group_.size()), stream, label);
    }
    shardlib::for_each(stream, 1, FinishNorm{summed, terms_.data(), group_.size(), result_.data()});
    return result_.data();
  }

 private:
  template <class T>
  static std::span<std::int64_t> words_of(T* data, int count) {
    return {reinterpret_cast<std::int64_t*>(data),
            static_cast<std::size_t>(count) * sizeof(T) / sizeof(std::int64_t)};
  }

  Group<Place> group_;
  Buffer<SummedTerms, Place> summed_;
  Buffer<LargestTerm, Place> terms_;
  Buffer<SharedNorm, Place> result_;
};

}  // namespace shardlib::detail
