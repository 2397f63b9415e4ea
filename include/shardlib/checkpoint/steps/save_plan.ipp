#pragma once

#include <shardlib/checkpoint/steps/save_plan.hpp>
#include <shardlib/core/json_limits.hpp>

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

namespace shardlib::detail {

/// Joins the blocks that continue each other along one dimension.
inline void join_along(int dim, std::vector<SavePlan::Block>& blocks) {
  // Blocks that differ only along `dim` lie on one line, and are ordered by where they start.
  std::map<std::vector<Index>, std::map<Index, SavePlan::Block>> lines;
  for (SavePlan::Block& block : std::exchange(blocks, {})) {
    Box across = block.box;
    Index const start = std::exchange(across.offsets[dim], 0);
    across.sizes[dim] = 0;
    std::vector<Index> line(across.offsets.begin(), across.offsets.end());
    line.insert(line.end(), across.sizes.begin(), across.sizes.end());
    lines[line][start] = std::move(block);
  }
  for (auto& line : lines) {
    Index end = -1;
    for (auto& [start, block] : line.second) {
      if (std::exchange(end, extent_of(block.box, dim).end) != start) {
        blocks.push_back(std::move(block));
        continue;
      }
      blocks.back().box.sizes[dim] += block.box.sizes[dim];
      std::ranges::move(block.pieces, std::back_inserter(blocks.back().pieces));
    }
  }
}

inline std::vector<SavePlan::Block> blocks_to_write(ListedTensor const& tensor, int rank) {
  // Each block costs a file, so those of a stack of layers or experts are joined. A few stay apart,
  // since a block of one piece is written with no copy.
  constexpr std::size_t few = 8;
  std::vector<SavePlan::Block> blocks;
  if (is_saved_whole(tensor) || tensor.shape.numel() == 0) {
    if (rank == 0) blocks.push_back({Box::whole(tensor.shape)});
    return blocks;
  }
  for (Piece const& piece : to_read(tensor, rank).pieces) {
    if (piece.primary) blocks.push_back({piece.box, {piece}});
  }
  for (std::size_t before = 0; blocks.size() > few && blocks.size() != before;) {
    before = blocks.size();
    for (int dim = 0; dim < tensor.shape.ndim(); ++dim) join_along(dim, blocks);
  }
  return blocks;
}

SHARDLIB_BODY SavePlan::SavePlan(Listing const& listing, int rank) {
  for (std::size_t i = 0; i < listing.tensors.size(); ++i) {
    ListedTensor const& tensor = listing.tensors[i];
    bool const is_whole = is_saved_whole(tensor);
    blocks.push_back(blocks_to_write(tensor, rank));
    for (std::size_t k = 0; k < blocks[i].size(); ++k) {
      if (!is_whole && k == shard_files.size()) shard_files.emplace_back();
      for (std::string const& name : tensor.names)
        (is_whole ? whole_file : shard_files[k]).push_back({i, k, name});
    }
  }
  split_long_files();
}

SHARDLIB_BODY void SavePlan::split_long_files() {
  // A header keeps all its offsets in one string, so a long file would first pass the limit on the
  // length of a string.
  constexpr std::size_t bytes_beside_a_name = 64;
  for (std::vector<Item>& file : std::exchange(shard_files, {})) {
    std::size_t bytes = max_json_stretch;
    for (Item& item : file) {
      if (bytes > max_json_stretch / 2) {
        shard_files.emplace_back();
        bytes = 0;
      }
      bytes += item.name.size() + bytes_beside_a_name;
      shard_files.back().push_back(std::move(item));
    }
  }
}

SHARDLIB_BODY std::vector<StoredPiece> SavePlan::pieces_in(Listing const& listing,
                                                           std::span<Item const> file) const {
  std::vector<StoredPiece> stored;
  for (auto const& [tensor, block, name] : file) {
    stored.push_back(
        piece_to_store(name, listing.tensors[tensor].stored_dtype, blocks[tensor][block].box));
  }
  return stored;
}

}  // namespace shardlib::detail
