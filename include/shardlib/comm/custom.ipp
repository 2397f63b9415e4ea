#pragma once

#include <shardlib/comm/custom.hpp>
#include <shardlib/comm/message_transport.hpp>

#include <numeric>
#include <optional>
#include <utility>
#include <vector>

namespace shardlib {

namespace detail {

/// Sends its messages through the caller's `Exchange`. A subgroup only renumbers the peers.
class CustomTransport final : public MessageTransport {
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
      : MessageTransport{rank,
                         static_cast<int>(members.size()),
                         {link->options.allocator, Cpu::default_allocator(),
                          link->options.check_calls}},
        link_{std::move(link)},
        members_{std::move(members)} {
    sends_.reserve(members_.size());
    receives_.reserve(members_.size());
  }

  void synchronize(NativeStream /*stream*/) override {
    if (std::optional<Failure> const& failure = link_->failure; failure) failure->raise();
  }

  std::shared_ptr<Transport> split(std::span<int const> members) override {
    if (members.empty()) return nullptr;
    return std::make_shared<CustomTransport>(link_, renumbered(members, members_),
                                             rank_among(members));
  }

 private:
  void post_send(Call const& /*call*/, Outgoing out, int peer) override {
    if (out.bytes > 0) sends_.push_back({members_[peer], const_cast<void*>(out.data), out.bytes});
  }

  void post_receive(Call const& /*call*/, Incoming in, int peer) override {
    if (in.bytes > 0) receives_.push_back({members_[peer], in.data, in.bytes});
  }

  void wait(Call const& call) override {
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

  void fail(Failure const& failure) override {
    link_->failure = failure;
    failure.raise();
  }

  std::shared_ptr<Link> link_;
  std::vector<int> members_;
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
