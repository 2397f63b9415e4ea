#pragma once

#include <shardlib/comm/arguments.hpp>
#include <shardlib/comm/host_channel.hpp>
#include <shardlib/core/hash.hpp>

namespace shardlib {

SHARDLIB_BODY std::string HostChannel::broadcast(std::string_view what, std::string text,
                                                 int root) const {
  detail::require_rank(detail::concat("the root of ", what), root, size());
  std::uint64_t length = text.size();
  transport_->host_broadcast(detail::host_call(what, sizeof(length), root),
                             {&length, sizeof(length)}, root);
  text.resize(length);
  transport_->host_broadcast(detail::host_call(what, length, root), {text.data(), length}, root);
  return text;
}

SHARDLIB_BODY SHARDLIB_NOINLINE void HostChannel::agree(std::string_view what,
                                                        std::string const& description) const {
  auto const hashes = all_gather(what, detail::hash_text(description));
  auto const odd = std::ranges::find_if(hashes, [&](auto hash) { return hash != hashes[0]; });
  if (odd == hashes.end()) return;
  auto const odd_rank = static_cast<int>(odd - hashes.begin());
  std::string const first = broadcast(what, description, 0);
  std::string const other = broadcast(what, description, odd_rank);
  auto const at = static_cast<std::size_t>(std::ranges::mismatch(first, other).in1 - first.begin());
  throw MismatchError("ranks disagree in ", what, ": rank 0 has ", line_at(first, at),
                      ", but rank ", odd_rank, " has ", line_at(other, at),
                      ". Give every rank the same.");
}

SHARDLIB_BODY SHARDLIB_NOINLINE void HostChannel::together(std::string_view what,
                                                           Callback<void()> work) const {
  std::optional<detail::Failure> failure;
  try {
    work();
  } catch (...) {
    failure = detail::Failure::current().on_rank(rank());
  }
  share(what, failure);
}

SHARDLIB_BODY std::string HostChannel::line_at(std::string_view text, std::size_t at) {
  std::size_t const begin = text.substr(0, at).rfind('\n') + 1;
  std::string_view const line = text.substr(begin, text.find('\n', begin) - begin);
  return line.empty() ? "nothing there" : detail::concat('"', line, '"');
}

SHARDLIB_BODY void HostChannel::share(std::string_view what,
                                      std::optional<detail::Failure> const& failure) const {
  constexpr int none = -1;
  auto const kinds = all_gather(what, failure ? static_cast<int>(failure->kind) : none);
  auto const first = std::ranges::find_if(kinds, [](int kind) { return kind != none; });
  if (first == kinds.end()) return;
  auto const root = static_cast<int>(first - kinds.begin());
  detail::Failure{static_cast<ErrorKind>(*first),
                  broadcast(what, failure ? failure->message : "", root)}
      .raise();
}

}  // namespace shardlib
