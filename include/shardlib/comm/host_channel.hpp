#pragma once

#include <shardlib/comm/arguments.hpp>
#include <shardlib/core/access.hpp>
#include <shardlib/core/hash.hpp>

#include <algorithm>
#include <optional>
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
  /// The group's. These two do not communicate.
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

  /// The root's text.
  [[nodiscard]] std::string broadcast(std::string_view what, std::string text, int root) const {
    detail::require_rank(detail::concat("the root of ", what), root, size());
    std::uint64_t length = text.size();
    transport_->host_broadcast(detail::host_call(what, sizeof(length), root),
                               {&length, sizeof(length)}, root);
    text.resize(length);
    transport_->host_broadcast(detail::host_call(what, length, root), {text.data(), length}, root);
    return text;
  }

  /// Checks that every rank has the same description. Only a hash travels when they do.
  /// @throws MismatchError on every rank, with the first line that differs.
  SHARDLIB_NOINLINE void agree(std::string_view what, std::string const& description) const {
    auto const hashes = all_gather(what, detail::hash_text(description));
    auto const odd = std::ranges::find_if(hashes, [&](auto hash) { return hash != hashes[0]; });
    if (odd == hashes.end()) return;
    auto const odd_rank = static_cast<int>(odd - hashes.begin());
    std::string const first = broadcast(what, description, 0);
    std::string const other = broadcast(what, description, odd_rank);
    auto const at =
        static_cast<std::size_t>(std::ranges::mismatch(first, other).in1 - first.begin());
    throw MismatchError("ranks disagree in ", what, ": rank 0 has ", line_at(first, at),
                        ", but rank ", odd_rank, " has ", line_at(other, at),
                        ". Give every rank the same.");
  }

  /// Runs `work`, which must not be collective. If it throws on any rank, every rank throws the
  /// error of the lowest of those, so none is left waiting.
  SHARDLIB_NOINLINE void together(std::string_view what, detail::Callback<void()> work) const {
    std::optional<detail::Failure> failure;
    try {
      work();
    } catch (...) {
      failure = detail::Failure::current().on_rank(rank());
    }
    share(what, failure);
  }

 private:
  friend struct detail::Access;

  explicit HostChannel(detail::Transport& transport) : transport_{&transport} {}

  static std::string line_at(std::string_view text, std::size_t at) {
    std::size_t const begin = text.substr(0, at).rfind('\n') + 1;
    std::string_view const line = text.substr(begin, text.find('\n', begin) - begin);
    return line.empty() ? "nothing there" : detail::concat('"', line, '"');
  }

  void share(std::string_view what, std::optional<detail::Failure> const& failure) const {
    constexpr int none = -1;
    auto const kinds = all_gather(what, failure ? static_cast<int>(failure->kind) : none);
    auto const first = std::ranges::find_if(kinds, [](int kind) { return kind != none; });
    if (first == kinds.end()) return;
    auto const root = static_cast<int>(first - kinds.begin());
    detail::Failure{static_cast<ErrorKind>(*first),
                    broadcast(what, failure ? failure->message : "", root)}
        .raise();
  }

  detail::Transport* transport_;
};

namespace detail {

inline HostChannel host_of(Transport& transport) { return Access::make<HostChannel>(transport); }

}  // namespace detail
}  // namespace shardlib
