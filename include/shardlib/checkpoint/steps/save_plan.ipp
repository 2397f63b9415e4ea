#pragma once

#include <shardlib/checkpoint/steps/save_plan.hpp>
#include <shardlib/core/json_limits.hpp>

#include <algorithm>

namespace shardlib::detail {

inline std::vector<Piece> pieces_to_write(ListedTensor const& tensor, int rank) {
  if (is_saved_whole(tensor) || tensor.shape.numel() == 0) {
    return rank == 0 ? std::vector<Piece>{{Box::whole(tensor.shape), nullptr, tensor.dtype}}
                     : std::vector<Piece>{};
  }
  std::vector<Piece> primary = to_read(tensor, rank).pieces;
  std::erase_if(primary, [](Piece const& piece) { return !piece.primary; });
  return primary;
}

SHARDLIB_BODY SavePlan::SavePlan(Listing const& listing, int rank) {
  for (std::size_t i = 0; i < listing.tensors.size(); ++i) {
    ListedTensor const& tensor = listing.tensors[i];
    bool const is_whole = is_saved_whole(tensor);
    pieces.push_back(pieces_to_write(tensor, rank));
    for (std::size_t k = 0; k < pieces[i].size(); ++k) {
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
  for (auto const& [tensor, piece, name] : file) {
    stored.push_back(
        piece_to_store(name, listing.tensors[tensor].stored_dtype, pieces[tensor][piece].box));
  }
  return stored;
}

}  // namespace shardlib::detail
