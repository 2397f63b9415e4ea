#pragma once

#include <shardlib/checkpoint/format/cast.hpp>
#include <shardlib/checkpoint/steps/listing.hpp>

#include <algorithm>
#include <array>
#include <map>
#include <set>

namespace shardlib::detail {

SHARDLIB_BODY std::string to_string(HeldTensor const& tensor) {
  constexpr std::array views{"", " in the local view", " in the full view"};
  return concat(quote(join(tensor.names, " = ")), ' ', tensor.dtype, ' ', tensor.shape,
                tensor.stored_dtype == tensor.dtype ? "" : concat(" as ", tensor.stored_dtype),
                views.at(static_cast<std::size_t>(tensor.view.kind)),
                tensor.view.rank0_only ? " on rank 0" : "", tensor.per_rank ? " per rank" : "");
}

SHARDLIB_BODY std::string Listing::description() const {
  std::set<std::string_view> seen;
  auto const claim = [&](std::string const& name) {
    if (seen.insert(name).second) return;
    throw UsageError("two entries are called ", quote(name), ". Tell them apart with `prefixed`.");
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

SHARDLIB_BODY std::vector<HeldTensor> held_tensors(std::span<Shard const> shards) {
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
