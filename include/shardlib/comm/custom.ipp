#pragma once

#include <shardlib/comm/call_history.hpp>
#include <shardlib/comm/custom.hpp>
#include <shardlib/comm/host_memory_check.hpp>

#include <numeric>
#include <optional>
#include <utility>
#include <vector>

namespace shardlib {

namespace detail {

/// Builds every collective from the caller's `Exchange`. A subgroup only renumbers the peers.
class CustomTransport final : public Transport {
 public:
  /// What a group shares with its subgroups.
  struct Link {
    Exchange exchange;
    CustomOptions options;
    std::optional<Failure> failure{};
    CallHistory history{};
  };

  /// `members` are the link's numbers of this group's ranks.
  CustomTransport(std::shared_ptr<Link> link, std::vector<int> members, int rank)
      : Transport{rank, static_cast<int>(members.size())},
        link_{std::move(link)},
        members_{std::move(members)},
        calls_(members_.size()) {
    sends_.reserve(members_.size());
    receives_.reserve(members_.size());
  }

  void barrier(Call const& call, NativeStream /*stream*/) override { compare(call); }

  void all_gather(Call const& call, Outgoing in, void* out, NativeStream /*stream*/) override {
    check(call);
    gather(call, in, out);
  }

  void broadcast(Call const& call, Incoming data, int root, NativeStream /*stream*/) override {
    check(call);
    spread(call, data, root);
  }

  void all_to_all(Call const& call, std::span<Outgoing const> sends,
                  std::span<Incoming const> receives, NativeStream /*stream*/) override {
    check(call);
    note_counts(sends, receives);
    for (std::size_t peer = 0; peer < members_.size(); ++peer)
      pair(peer, sends[peer], receives[peer]);
    exchange(call);
  }

  void send(Call const& call, Outgoing data, NativeStream /*stream*/) override {
    pair(static_cast<std::size_t>(call.peer), data, {});
    exchange(call);
  }

  void receive(Call const& call, Incoming data, NativeStream /*stream*/) override {
    pair(static_cast<std::size_t>(call.peer), {}, data);
    exchange(call);
  }

  void host_all_gather(Call const& call, Outgoing in, void* out) override {
    compare(call);
    gather(call, in, out);
  }

  void host_broadcast(Call const& call, Incoming data, int root) override {
    compare(call);
    spread(call, data, root);
  }

  void synchronize(NativeStream /*stream*/) override {
    if (std::optional<Failure> const& failure = link_->failure; failure) failure->raise();
  }

  Allocation allocate(Call const& call) override {
    compare(call);
    Allocation memory;
    host_of(*this).together("an allocation", [&] {
      memory =
          detail::allocate(link_->options.allocator, static_cast<std::size_t>(call.count), nullptr);
    });
    return memory;
  }

  void require_memory(std::string_view what, std::uint64_t bytes) override {
    require_memory_of_hosts(host_of(*this), what, bytes);
  }

  std::shared_ptr<Transport> split(std::span<int const> members) override {
    if (members.empty()) return nullptr;
    return std::make_shared<CustomTransport>(link_, renumbered(members, members_),
                                             rank_among(members));
  }

  [[nodiscard]] std::size_t chunk_bytes() const override {
    return round_up<std::size_t>(staged_bytes / members_.size(), 64 << 10);
  }

 private:
  /// Over all peers, as for MPI.
  static constexpr std::size_t staged_bytes = std::size_t{4} << 20;

  /// Lists what goes to one peer and comes from it.
  void pair(std::size_t peer, Outgoing out, Incoming in) {
    if (std::cmp_equal(peer, rank())) return Cpu::copy(in.data, out.data, out.bytes, {});
    if (out.bytes > 0) sends_.push_back({members_[peer], const_cast<void*>(out.data), out.bytes});
    if (in.bytes > 0) receives_.push_back({members_[peer], in.data, in.bytes});
  }

  void exchange(Call const& call) {
    link_->history.note(call);

    try {
      if (!link_->failure && sends_.size() + receives_.size() > 0) {
        link_->exchange(sends_, receives_, link_->options.timeout);
      }
    } catch (...) {
      Failure const cause = Failure::current();
      link_->failure = {cause.kind == ErrorKind::timeout ? cause.kind : ErrorKind::transport,
                        concat("the caller's transport failed in ", call, ": ", cause.message)};
      link_->history.print_after(cause, members_[static_cast<std::size_t>(rank())]);
    }
    sends_.clear();
    receives_.clear();
    synchronize(nullptr);
  }

  void gather(Call const& call, Outgoing in, void* out) {
    for (std::size_t peer = 0; peer < members_.size(); ++peer) {
      pair(peer, in, {static_cast<std::byte*>(out) + peer * in.bytes, in.bytes});
    }
    exchange(call);
  }

  void spread(Call const& call, Incoming data, int root) {
    if (rank() != root) pair(static_cast<std::size_t>(root), {}, data);
    for (int peer = 0; rank() == root && peer < size(); ++peer) {
      if (peer != root) pair(static_cast<std::size_t>(peer), {data.data, data.bytes}, {});
    }
    exchange(call);
  }

  void check(Call const& call) {
    if (link_->options.check_calls) compare(call);
    lineage().note(call);
  }

  /// Every comparison is the same size, so it completes even when the calls differ.
  void compare(Call const& call) {
    link_->failure =
        compare_calls(call, calls_, [&](Outgoing own, void* all) { gather(call, own, all); });
    synchronize(nullptr);
  }

  std::shared_ptr<Link> link_;
  std::vector<int> members_;
  std::vector<SignedCall> calls_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
};

}  // namespace detail

SHARDLIB_BODY Group<> custom_group(int rank, int ranks, Exchange exchange, CustomOptions options) {
  if (ranks < 1 || ranks > 1 << 20)
    throw UsageError("a group cannot have ", ranks, " ranks. Use 1 to 2^20.");
  detail::require_rank("this rank's number", rank, ranks);
  if (!exchange) throw UsageError("a custom group has no exchange. Give it one.");
  detail::require_timeout(options.timeout);
  if (!options.allocator) options.allocator = Cpu::default_allocator();

  using detail::CustomTransport;
  std::vector<int> everyone(static_cast<std::size_t>(ranks));
  std::iota(everyone.begin(), everyone.end(), 0);
  auto link =
      std::make_shared<CustomTransport::Link>(CustomTransport::Link{std::move(exchange), options});
  Group<> world = detail::group_on_host(
      std::make_shared<CustomTransport>(std::move(link), std::move(everyone), rank),
      options.allocator);
  world.host().agree("the start of a group", detail::concat("check_calls ", options.check_calls));
  return world;
}

}  // namespace shardlib
