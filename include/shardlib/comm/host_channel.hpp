#pragma once

#include <shardlib/comm/transport.hpp>
#include <shardlib/core/access.hpp>

#include <algorithm>
#include <concepts>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace shardlib {

/// A group's channel for metadata and errors. Every call is collective, blocks, and takes host
/// memory. `what` names the call in errors. Get one from `Group::host`; the group must
/// outlive it.
class HostChannel {
 public:
  /// @{
  /// The group's rank and size. These two do not communicate.
  [[nodiscard]] int rank() const { return transport_->rank(); }
  [[nodiscard]] int size() const { return transport_->size(); }
  /// @}

  /// Every rank's value, in rank order.
  template <class T>
  [[nodiscard]] std::vector<T> all_gather(std::string_view what, T const& value) const {
    static_assert(std::is_trivially_copyable_v<T>, "shardlib: the host channel moves plain data");
    std::vector<T> all(static_cast<std::size_t>(size()));
    transport_->host_all_gather(detail::host_call(what, sizeof(T)), {&value, sizeof(T)},
                                all.data());
    return all;
  }

  /// The same for bytes, of which all ranks give as many. `all` has room for every rank's.
  void all_gather(std::string_view what, Outgoing own, void* all) const {
    transport_->host_all_gather(detail::host_call(what, own.bytes), own, all);
  }

  /// Every rank's list, in rank order. They may differ in length.
  template <class T>
  [[nodiscard]] std::vector<std::vector<T>> all_gather_lists(std::string_view what,
                                                             std::vector<T> own) const {
    static_assert(std::is_trivially_copyable_v<T>, "shardlib: the host channel moves plain data");
    auto const lengths = all_gather(what, std::ssize(own));
    own.resize(static_cast<std::size_t>(std::ranges::max(lengths)));
    std::vector<T> all(own.size() * lengths.size());
    std::size_t const bytes = own.size() * sizeof(T);
    transport_->host_all_gather(detail::host_call(what, bytes), {own.data(), bytes}, all.data());
    std::vector<std::vector<T>> lists;
    lists.reserve(lengths.size());
    for (auto const length : lengths) {
      auto const first = all.begin() + std::ssize(lists) * std::ssize(own);
      lists.emplace_back(first, first + length);
    }
    return lists;
  }

  /// Gives every rank the root's text.
  [[nodiscard]] std::string broadcast(std::string_view what, std::string text, int root) const;

  /// Every rank's `bytes` become the root's. All give as many. It is a template so that a braced
  /// argument, such as `{}`, always means text.
  template <std::same_as<Incoming> Bytes>
  void broadcast(std::string_view what, Bytes bytes, int root) const {
    transport_->host_broadcast(detail::host_call(what, bytes.bytes, root), bytes);
  }

  /// Checks that every rank has the same description. Only a hash travels when they do.
  /// @throws MismatchError on every rank, with the first line that differs.
  void agree(std::string_view what, std::string const& description) const;

  /// Runs `work`, which must not be collective. If it throws on any rank, every rank throws the
  /// error of the lowest of those, so none is left waiting.
  void together(std::string_view what, Callback<void()> work) const;

 private:
  friend struct detail::Access;

  explicit HostChannel(detail::Transport& transport) : transport_{&transport} {}

  detail::Transport* transport_;
};

/// Collective. For `MeshShape::by_host`: a number for each rank, which is equal where ranks can
/// share memory.
std::vector<std::uint64_t> hosts_of(HostChannel const& group);

namespace detail {

inline HostChannel host_of(Transport& transport) { return Access::make<HostChannel>(transport); }

/// Collective. Throws on every rank unless each host has room for the `bytes` of all its ranks.
void require_memory_of_hosts(HostChannel const& host, std::string_view what, std::uint64_t bytes);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/host_channel.ipp>
#endif
