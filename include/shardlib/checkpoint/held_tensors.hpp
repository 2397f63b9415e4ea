#pragma once

#include <shardlib/tensor/shard.hpp>

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardlib {

/// Maps a tensor's name to another, or to nothing, which leaves that name out.
using Rename = std::function<std::optional<std::string>(std::string const&)>;

namespace detail {

inline std::optional<std::string> renamed(Rename const& rename, std::string const& name) {
  return rename ? rename(name) : name;
}

/// One tensor of a source, with this rank's shards of it.
struct HeldTensor {
  TensorInfo const* info;
  DType dtype;
  /// Only those that have elements.
  std::vector<Shard> shards{};

  /// Its own name, then its aliases.
  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> all{info->name};
    all.insert(all.end(), info->aliases.begin(), info->aliases.end());
    return all;
  }

  /// What ranks must agree on.
  friend std::string to_string(HeldTensor const& tensor) {
    return concat(quote(join(tensor.names(), " = ")), ' ', tensor.dtype, ' ', tensor.info->shape);
  }
};

/// In the order of the source, which is the same on every rank.
inline std::vector<HeldTensor> held_tensors(std::span<Shard const> shards) {
  std::vector<HeldTensor> tensors;
  std::map<TensorInfo const*, std::size_t> positions;
  for (Shard const& shard : shards) {
    auto const [position, is_new] = positions.emplace(shard.tensor, tensors.size());
    if (is_new) tensors.push_back({shard.tensor, shard.dtype});
    if (!shard.part.empty()) tensors[position->second].shards.push_back(shard);
  }
  return tensors;
}

}  // namespace detail
}  // namespace shardlib
