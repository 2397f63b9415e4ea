#pragma once

#include <shardlib/fsdp/flat_slices.hpp>

namespace shardlib {

SHARDLIB_BODY Index FlatSlices::offset_of(Shard const& shard) const {
  return (static_cast<std::byte*>(shard.data) - static_cast<std::byte*>(flat_shard_.data)) /
         static_cast<Index>(size_of(flat_shard_.dtype));
}

SHARDLIB_BODY void FlatSlices::list_shards(int rank, Shard const& slice) {
  Range const held = layout_->slice(rank);
  Range const used{0, layout_->entries().empty() ? 0 : layout_->entries().back().range.end};
  flat_info_ =
      std::make_unique<TensorInfo const>(TensorInfo{layout_->name() + ".flat_param", {used.end}});
  auto const shard_of = [&](TensorInfo const& tensor, Range part) {
    Shard shard = slice;
    shard.tensor = &tensor;
    shard.box = Box::whole(tensor.shape);
    shard.part = part;
    return shard;
  };
  flat_shard_ = shard_of(*flat_info_, detail::clamp(held, used));
  for (FlatLayout::Entry const& entry : layout_->entries()) {
    Shard& shard = shards_.emplace_back(shard_of(entry.info, layout_->part(entry, rank)));
    Index const offset = detail::clamp(entry.range, held).begin - held.begin;
    shard.data = detail::advance(slice.data, offset, slice.dtype);
    shard.dtype = entry.own_dtype.value_or(slice.dtype);
    shard.keeps_dtype = entry.own_dtype.has_value();
  }
}

}  // namespace shardlib
