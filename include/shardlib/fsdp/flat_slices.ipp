#pragma once

#include <shardlib/fsdp/flat_slices.hpp>

#include <algorithm>
#include <utility>

namespace shardlib {

SHARDLIB_BODY Index FlatSlices::offset_of(Shard const& shard) const {
  return (static_cast<std::byte*>(shard.data) - static_cast<std::byte*>(flat_shard_.data)) /
         static_cast<Index>(size_of(flat_shard_.dtype));
}

SHARDLIB_BODY std::span<Shard const> FlatSlices::shards_of(FlatLayout::Entry const& entry) const {
  auto const index = static_cast<std::size_t>(&entry - layout_->entries().data());
  return shards().subspan(first_shards_[index], first_shards_[index + 1] - first_shards_[index]);
}

SHARDLIB_BODY void FlatSlices::list_shards(int rank, Shard const& slice) {
  slice_number_ = rank;
  Range const held = layout_->slice(rank);
  flat_info_ = std::make_unique<TensorInfo const>(
      TensorInfo{layout_->name() + ".flat_param", layout_->joint_shape()});
  flat_shard_ = slice;
  flat_shard_.tensor = flat_info_.get();
  flat_shard_.box = layout_->joint_box();
  flat_shard_.part = detail::clamp(held, {0, layout_->used_size()});
  for (FlatLayout::Entry const& entry : layout_->entries()) {
    Shard first = slice;
    first.tensor = &entry.info;
    first.dtype = entry.own_dtype.value_or(slice.dtype);
    first.keeps_dtype = entry.own_dtype.has_value();
    for (std::size_t i = 0; i < entry.arrays.size(); ++i) {
      Range const part = layout_->part(entry, rank, i);
      bool const is_last_chance =
          i + 1 == entry.arrays.size() && shards_.size() == first_shards_.back();
      if (part.empty() && !is_last_chance) continue;
      Index const offset = detail::clamp(entry.arrays[i].range, held).begin - held.begin;
      first.data = detail::advance(slice.data, offset, slice.dtype);
      list_runs(entry.arrays[i], part, first);
    }
    first_shards_.push_back(shards_.size());
  }
}

SHARDLIB_BODY void FlatSlices::list_runs(FlatLayout::Array const& array, Range held,
                                         Shard const& first) {
  LocalTensor const& local = array.local;
  // The box's elements start at `start` in the local tensor, and the shard has those in `run`.
  auto const add = [&](LocalTensor::Part const& part, Box const& box, Index start, Range run) {
    Shard& shard = shards_.emplace_back(first);
    shard.box = box;
    shard.part = {run.begin - start, run.end - start};
    shard.data = detail::advance(first.data, run.begin - held.begin, first.dtype);
    shard.primary &= part.primary;
    shard.shares_allocation = true;
    parts_.push_back(&part);
  };
  auto const is_like_first = [&](LocalTensor::Part const& part) {
    return part.has_copies == local.parts.front().has_copies;
  };
  // If they are all here, the parts lie side by side just as in the whole tensor.
  if (local.shape == first.tensor->shape && std::ranges::all_of(local.parts, is_like_first))
    return add(local.parts.front(), Box::whole(local.shape), 0, held);
  if (local.parts.size() == 1) return add(local.parts.front(), local.parts.front().box, 0, held);
  if (held.empty()) return add(local.parts.front(), local.parts.front().box, held.begin, held);

  Index const row_size = local.shape.numel() / array.outer_rows();
  for (Index row = held.begin / row_size; row * row_size < held.end; ++row) {
    Index start = row * row_size;
    for (LocalTensor::Part const& part : local.parts) {
      Box box = part.box;
      for (Index dim = local.joined_dim - 1, rest = row; dim >= 0; --dim) {
        Index const extent = std::exchange(box.sizes[static_cast<int>(dim)], 1);
        box.offsets[static_cast<int>(dim)] += std::exchange(rest, rest / extent) % extent;
      }
      Range const run = detail::clamp({start, start + box.numel()}, held);
      // A norm counts its blocks from a shard's start, so they must not depend on where slices end.
      Index const aligned = std::min(detail::round_up(run.begin, detail::block_size), run.end);
      for (Range const each : {Range{run.begin, aligned}, Range{aligned, run.end}}) {
        if (!each.empty()) add(part, box, start, each);
      }
      start += box.numel();
    }
  }
}

}  // namespace shardlib
