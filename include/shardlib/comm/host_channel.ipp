#pragma once

#include <shardlib/comm/arguments.hpp>
#include <shardlib/comm/host_channel.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/device/host_id.hpp>
#include <shardlib/device/host_memory.hpp>

#include <optional>

namespace shardlib {

SHARDLIB_BODY std::string HostChannel::broadcast(std::string_view what, std::string text,
                                                 int root) const {
  detail::require_rank(detail::concat("the root of ", what), root, size());
  std::uint64_t length = text.size();
  broadcast(what, Incoming{&length, sizeof(length)}, root);
  text.resize(length);
  broadcast(what, Incoming{text.data(), length}, root);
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
  auto const differing_line = [&](std::string_view text) -> std::string {
    std::size_t const begin = text.substr(0, at).rfind('\n') + 1;
    std::string_view const line = text.substr(begin, text.find('\n', begin) - begin);
    return line.empty() ? "nothing there" : detail::concat('"', line, '"');
  };
  throw MismatchError("ranks disagree in ", what, ": rank 0 has ", differing_line(first),
                      ", but rank ", odd_rank, " has ", differing_line(other),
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
  constexpr int none = -1;
  auto const kinds = all_gather(what, failure ? static_cast<int>(failure->kind) : none);
  auto const first = std::ranges::find_if(kinds, [](int kind) { return kind != none; });
  if (first == kinds.end()) return;
  auto const root = static_cast<int>(first - kinds.begin());
  detail::Failure{static_cast<ErrorKind>(*first),
                  broadcast(what, failure ? failure->message : "", root)}
      .raise();
}

SHARDLIB_BODY std::vector<std::uint64_t> hosts_of(HostChannel const& group) {
  return group.all_gather("the search for hosts", detail::host_id());
}

SHARDLIB_BODY void detail::require_memory_of_hosts(HostChannel const& host, std::string_view what,
                                                   std::uint64_t bytes) {
  struct Need {
    std::uint64_t host, bytes;
  };
  Need const own{host_id(), bytes};
  std::uint64_t total = 0;
  for (Need const& need : host.all_gather(what, own)) {
    if (need.host == own.host) total += std::min(need.bytes, unlimited - total);
  }
  host.together(what, [&] { require_host_memory(concat(what, " on this host's ranks"), total); });
}

}  // namespace shardlib
