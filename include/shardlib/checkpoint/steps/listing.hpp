#pragma once

#include <shardlib/checkpoint/format/cast.hpp>
#include <shardlib/tensor/shard.hpp>

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

namespace shardlib::detail {

/// One tensor of a state, with this rank's shards of it.
struct HeldTensor {
  /// Its own name, then its aliases.
  std::vector<std::string> names;
  Shape shape;
  DType dtype;
  /// What it is saved as.
  DType stored_dtype = dtype;
  /// Only those that have elements. Their `tensor` has the shape, but perhaps an older name.
  std::vector<Shard> shards{};
  ViewChoice view{};
  bool per_rank = false;
  /// Whether replicas might differ, so that a save should look.
  bool compares_replicas = false;
  /// A flat buffer of the local view, whose slices stay where they are.
  bool is_flat = false;
  /// What the shards point at, if the source has no such thing.
  std::shared_ptr<void const> owner{};

  [[nodiscard]] std::string const& name() const { return names.front(); }
};

/// What ranks must agree on.
inline std::string to_string(HeldTensor const& tensor) {
  constexpr std::array views{"", " in the local view", " in the full view"};
  return concat(quote(join(tensor.names, " = ")), ' ', tensor.dtype, ' ', tensor.shape,
                tensor.stored_dtype == tensor.dtype ? "" : concat(" as ", tensor.stored_dtype),
                views.at(static_cast<std::size_t>(tensor.view.kind)),
                tensor.view.rank0_only ? " on rank 0" : "", tensor.per_rank ? " per rank" : "");
}

/// A small value of a state.
struct HeldValue {
  std::string name;
  std::function<std::string()> text;
  /// Returns what would assign the text, so that all can be checked before any is assigned.
  /// Otherwise it throws a `FileError` whose message follows the value's name.
  std::function<std::function<void()>(std::string const&)> parse;
};

/// All that a state holds, in an order that is the same on every rank.
struct Listing {
  std::vector<HeldTensor> tensors{};
  std::vector<HeldValue> values{};

  /// A line for each entry.
  /// @throws UsageError if two have one name.
  [[nodiscard]] std::string description() const {
    std::set<std::string_view> seen;
    auto const claim = [&](std::string const& name) {
      if (seen.insert(name).second) return;
      throw UsageError("two entries are called ", quote(name),
                       ". Tell them apart with `prefixed`.");
    };
    std::string text;
    for (HeldTensor const& tensor : tensors) {
      std::ranges::for_each(tensor.names, claim);
      text += concat(tensor, '\n');
    }
    for (HeldValue const& value : values) {
      claim(value.name);
      text += concat("the value ", quote(value.name), '\n');
    }
    return text;
  }
};

/// Groups shards by their tensors' names.
inline std::vector<HeldTensor> held_tensors(std::span<Shard const> shards) {
  std::vector<HeldTensor> tensors;
  std::map<std::string_view, std::size_t> positions;
  for (Shard const& shard : shards) {
    TensorInfo const& info = *shard.tensor;
    auto const [position, is_new] = positions.emplace(info.name, tensors.size());
    if (is_new) {
      tensors.push_back({info.aliases, info.shape, shard.dtype});
      tensors.back().names.insert(tensors.back().names.begin(), info.name);
    }
    HeldTensor& tensor = tensors[position->second];
    if (tensor.shape != info.shape || tensor.dtype != shard.dtype) {
      throw UsageError("two tensors are called ", quote(info.name), ". Give each its own name.");
    }
    if (!shard.part.empty()) tensor.shards.push_back(shard);
  }
  return tensors;
}

}  // namespace shardlib::detail
