#pragma once

#include <shardlib/tensor/shard_placement.hpp>

#include <algorithm>
#include <charconv>

namespace shardlib {

SHARDLIB_BODY ShardPlacement ShardPlacement::parse(std::string_view text,
                                                   std::span<std::string const> workers) {
  auto const refuse = [&](auto const&... fault) {
    throw UsageError("the placement ", detail::quote(text), ' ', fault...,
                     ". Write it like 'rank:0/cuda:0' or 'rank:1/cpu'.");
  };
  ShardPlacement placement;
  if (placement.take_device(text)) return placement;

  std::size_t const slash = text.find('/');
  std::string_view const owner = text.substr(0, slash);
  std::string_view const device = owner == text ? "cpu" : text.substr(slash + 1);
  if (device.find('/') != std::string_view::npos) refuse("has more than one '/'");
  if (owner.empty()) refuse("has no owner");
  if (!placement.take_device(device)) refuse("has the unknown device ", detail::quote(device));
  if (owner.find(':') != std::string_view::npos) {
    placement.rank = number_after("rank:", owner);
    if (!placement.rank) refuse("has a ':' in an owner that is not 'rank:' and digits");
  } else {
    auto const worker = std::ranges::find(workers, owner);
    if (worker == workers.end()) refuse("has the unknown worker ", detail::quote(owner));
    placement.rank = static_cast<int>(worker - workers.begin());
  }
  return placement;
}

SHARDLIB_BODY std::optional<int> ShardPlacement::number_after(std::string_view prefix,
                                                              std::string_view text) {
  if (!text.starts_with(prefix) || text.find('-') != std::string_view::npos) return std::nullopt;
  int number = 0;
  char const* const last = text.data() + text.size();
  auto const [end, error] = std::from_chars(text.data() + prefix.size(), last, number);
  return error == std::errc{} && end == last ? std::optional{number} : std::nullopt;
}

SHARDLIB_BODY bool ShardPlacement::take_device(std::string_view text) {
  index = number_after("cuda:", text);
  if (text == "cpu" || number_after("cpu:", text) == 0) device = DeviceKind::cpu;
  if (text == "cuda" || index) device = DeviceKind::cuda;
  return device != DeviceKind::any;
}

SHARDLIB_BODY std::string to_string(ShardPlacement const& placement) {
  std::string text = placement.rank ? detail::concat("rank:", *placement.rank) : "";
  if (placement.device == DeviceKind::any) return text;
  return detail::concat(text, text.empty() ? "" : "/",
                        placement.device == DeviceKind::cpu ? "cpu" : "cuda",
                        placement.index ? detail::concat(':', *placement.index) : "");
}

namespace detail {

SHARDLIB_BODY int owner_of(ShardPlacement const& placement, int ranks) {
  int const rank = placement.rank.value_or(ranks == 1 ? 0 : -1);
  if (rank >= 0 && rank < ranks) return rank;
  throw UsageError("the placement ", quote(to_string(placement)), " names no rank of this group. ",
                   "Use rank:0 to rank:", ranks - 1, ", counted within the tensor's group.");
}

}  // namespace detail

}  // namespace shardlib
