#pragma once

#include <shardlib/comm/call.hpp>
#include <shardlib/core/callback.hpp>
#include <shardlib/core/scope.hpp>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

// Note [Balance]
// Shared memory compares every call. Over a network that would cost an exchange each, so there a
// rank adds a hash of each call to a balance, with factors that sum to zero over the group. A
// subgroup's calls also enter the balances of the groups above it. So if all ranks have made the
// same calls, a group's balances sum to zero. The norm's exchange carries that sum in each step,
// and so does each call of the host channel.

namespace shardlib {

/// What one rank's groups have in common, if they were all split from one.
class Family {
 public:
  /// The object that this key names, which `make` gives unless somebody still holds one.
  std::shared_ptr<void> share(std::string const& key, Callback<std::shared_ptr<void>()> make);

  /// One object that the layers above keep for as long as the family lasts. The first call makes
  /// it.
  [[nodiscard]] void* attachment(std::shared_ptr<void> (*make)()) {
    std::call_once(is_attached_, [&] { attachment_ = make(); });
    return attachment_.get();
  }

 private:
  std::once_flag is_attached_;
  std::shared_ptr<void> attachment_;
  std::map<std::string, std::weak_ptr<void>> shared_;
  std::mutex mutex_;
};

/// A group's place among those that were split from one, and the balance of its calls.
class Lineage {
 public:
  /// The lineage of a group that was split from none.
  Lineage(int rank, int size) : rank_{rank}, size_{size}, job_size_{size} {}
  /// The lineage of the group that these `members` of `parent` form.
  Lineage(Lineage const& parent, std::span<int const> members);

  /// What this rank's groups of one job share.
  [[nodiscard]] Family& family() const { return *family_; }
  /// The size of the first group, and the number that one of this group's ranks has there.
  /// @{
  [[nodiscard]] int job_size() const { return job_size_; }
  [[nodiscard]] int job_rank(int rank) const {
    return job_ranks_.empty() ? rank : job_ranks_[static_cast<std::size_t>(rank)];
  }
  /// @}
  /// How many ranks are in both groups. It is unknown if they were made apart.
  [[nodiscard]] std::optional<int> ranks_shared_with(Lineage const& other) const;
  /// Whether both have the same ranks, in any order. Groups that were made apart compare by size.
  [[nodiscard]] bool has_ranks_of(Lineage const& other) const;

  /// These are all made collectively, so their numbers agree on every rank.
  /// @{
  Index number_a_source() { return sources_++; }
  Index number_an_optimizer() { return optimizers_++; }
  Index number_a_transfer() { return transfers_++; }
  [[nodiscard]] Index sources() const { return sources_; }
  /// @}

  /// This rank's share of a sum over the group, which is zero if all give the same `hash`.
  [[nodiscard]] std::uint64_t share_of(std::uint64_t hash) const {
    return rank_ == 0 ? hash * static_cast<std::uint64_t>(1 - size_) : hash;
  }
  /// This rank's share of a sum that is zero while ranks have made the same calls.
  [[nodiscard]] std::uint64_t balance() const { return *balances_.front(); }
  /// A step has reported that the balance is off, and applied nothing. The group may still save.
  void excuse() { is_excused_ = true; }

  /// Keeps the calls made within the scope from failing on the balance. A step uses it because it
  /// reports that fault itself, after which the group lives on.
  Scope excuse_for_now() {
    return Scope{[this, before = std::exchange(is_excused_, true)] { is_excused_ = before; }};
  }

 protected:
  int rank_;
  int size_;
  int job_size_;
  /// Each member's number in the first group. That group itself needs no table.
  std::vector<int> job_ranks_;
  std::shared_ptr<Family> family_ = std::make_shared<Family>();
  /// This group's, and then those of the groups that it was split from.
  std::vector<std::shared_ptr<std::uint64_t>> balances_{std::make_shared<std::uint64_t>()};
  std::uint64_t last_noted_ = 0;
  Index sources_ = 0;
  Index optimizers_ = 0;
  Index transfers_ = 0;
  bool is_excused_ = false;
};

namespace detail {

/// What ranks exchange to compare a call, and with it all those before. See Note [Balance].
struct SignedCall {
  Call call;
  std::uint64_t balance;
  std::uint64_t is_excused;
};

/// The transport's side of a lineage, which enters its calls and compares them.
class CallBalance : public Lineage {
 public:
  using Lineage::Lineage;

  /// Enters a collective call.
  void note(Call const& call);
  /// Enters what this rank sends to a peer in that call, and what it expects from it.
  void note_bytes(int peer, std::size_t sent, std::size_t received);

  [[nodiscard]] SignedCall sign(Call const& call) const {
    return {call, balance(), is_excused_ ? 1U : 0U};
  }
  /// Given every rank's, the failure of ranks that differ in this call or in an earlier one.
  [[nodiscard]] std::optional<Failure> compare(std::span<SignedCall const> calls);

 private:
  void add(std::uint64_t amount);

  std::uint64_t compared_ = 0;
};

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/lineage.ipp>
#endif
