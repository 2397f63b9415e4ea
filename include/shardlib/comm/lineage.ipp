#pragma once

#include <shardlib/comm/lineage.hpp>
#include <shardlib/core/hash.hpp>

#include <algorithm>

namespace shardlib {

SHARDLIB_BODY std::shared_ptr<void> Family::share(std::string const& key,
                                                  Callback<std::shared_ptr<void>()> make) {
  std::scoped_lock const lock{mutex_};
  std::erase_if(shared_, [](auto const& entry) { return entry.second.expired(); });
  std::shared_ptr<void> object = shared_[key].lock();
  if (!object) shared_[key] = object = make();
  return object;
}

SHARDLIB_BODY Lineage::Lineage(Lineage const& parent, std::span<int const> members)
    : rank_{static_cast<int>(std::ranges::find(members, parent.rank_) - members.begin())},
      size_{static_cast<int>(members.size())},
      job_size_{parent.job_size_},
      family_{parent.family_} {
  for (int const member : members) job_ranks_.push_back(parent.job_rank(member));
  balances_.insert(balances_.end(), parent.balances_.begin(), parent.balances_.end());
  // Each subgroup starts its hashes differently, or the faults of two could cancel.
  last_noted_ = static_cast<std::uint64_t>(job_ranks_.front());
}

SHARDLIB_BODY std::optional<int> Lineage::ranks_shared_with(Lineage const& other) const {
  if (family_ != other.family_) return std::nullopt;
  if (this == &other || size_ == job_size_ || other.size_ == job_size_)
    return std::min(size_, other.size_);
  std::vector<int> is_member(static_cast<std::size_t>(job_size_));
  for (int const rank : job_ranks_) is_member[rank] = 1;
  int shared = 0;
  for (int const rank : other.job_ranks_) shared += is_member[rank];
  return shared;
}

SHARDLIB_BODY bool Lineage::has_ranks_of(Lineage const& other) const {
  return size_ == other.size_ && ranks_shared_with(other).value_or(size_) == size_;
}

namespace detail {

SHARDLIB_BODY void CallBalance::note(Call const& call) {
  last_noted_ = mix(last_noted_, hash_of(call));
  add(share_of(last_noted_));
}

SHARDLIB_BODY void CallBalance::note_bytes(int peer, std::size_t sent, std::size_t received) {
  auto const hash = [&](int from, int to, std::size_t bytes) {
    return mix(mix(last_noted_, static_cast<std::uint64_t>(Index{from} * size_ + to)), bytes);
  };
  if (peer != rank_) add(hash(rank_, peer, sent) - hash(peer, rank_, received));
}

SHARDLIB_BODY std::optional<Failure> CallBalance::compare(std::span<SignedCall const> calls) {
  ++compared_;
  std::uint64_t sum = 0;
  for (int rank = 0; SignedCall const& each : calls) {
    if (each.call != calls[0].call)
      return calls_differ(compared_, 0, calls[0].call, rank, each.call);
    sum += each.balance;
    ++rank;
  }
  if (sum == 0 || std::ranges::any_of(calls, &SignedCall::is_excused)) return std::nullopt;
  return Failure{ErrorKind::mismatch,
                 concat("ranks made different calls before ", calls[0].call,
                        ", so what those gave is wrong. Every rank must make the same calls in the "
                        "same order: set check_calls to find the first that differs.")};
}

SHARDLIB_BODY void CallBalance::add(std::uint64_t amount) {
  for (auto const& balance : balances_) *balance += amount;
}

}  // namespace detail
}  // namespace shardlib
