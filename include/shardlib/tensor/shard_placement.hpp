#pragma once

#include <shardlib/core/error.hpp>

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace shardlib {

/// The device that a `ShardPlacement` asks for. It is checked against the tensor's, and moves
/// nothing.
enum class DeviceKind : std::uint8_t {
  /// Wherever the tensor's placement policy puts it.
  any,
  cpu,
  cuda,
};

/// The rank that holds a shard, counted within the tensor's group, and that rank's device.
struct ShardPlacement {
  /// Empty where only a device was named, which suits a group of one rank.
  std::optional<int> rank;
  DeviceKind device = DeviceKind::any;  ///< It must suit the tensor's placement policy.
  /// Which GPU. By default, the rank's current one.
  std::optional<int> index;

  ShardPlacement() = default;
  /// That rank, with whatever device the tensor is on.
  ShardPlacement(int owner) : rank{owner} {}
  /// @{
  /// As `parse` reads it, with no workers' names.
  ShardPlacement(char const* text) : ShardPlacement{parse(text)} {}
  ShardPlacement(std::string const& text) : ShardPlacement{parse(text)} {}
  /// @}

  /// Reads `OWNER/DEVICE`, `DEVICE`, or `OWNER` for its CPU. An owner is `rank:N` or one of
  /// `workers`, which names the ranks in order. A device is `cpu`, `cuda` or `cuda:N`.
  /// @throws UsageError
  static ShardPlacement parse(std::string_view text, std::span<std::string const> workers = {});

  /// Compares field by field, so `any` differs from `cpu` even for a tensor on CPUs.
  friend bool operator==(ShardPlacement const&, ShardPlacement const&) = default;

 private:
  static std::optional<int> number_after(std::string_view prefix, std::string_view text);
  bool take_device(std::string_view text);
};

/// Gives text such as "rank:1/cuda:0". What is not set is left out.
std::string to_string(ShardPlacement const& placement);

namespace detail {

/// @throws UsageError unless the placement names a rank of the group.
int owner_of(ShardPlacement const& placement, int ranks);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/shard_placement.ipp>
#endif
