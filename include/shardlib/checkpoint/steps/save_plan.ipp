#pragma once

#include <shardlib/checkpoint/steps/save_plan.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY SavePlan::SavePlan(Listing const& listing, int rank) {
  for (std::size_t i = 0; i < listing.tensors.size(); ++i) {
    HeldTensor const& tensor = listing.tensors[i];
    bool const is_whole = is_saved_whole(tensor);
    pieces.push_back(pieces_to_write(tensor, rank));
    for (std::size_t k = 0; k < pieces[i].size(); ++k) {
      if (!is_whole && k == shard_files.size()) shard_files.emplace_back();
      for (std::string const& name : tensor.names)
        (is_whole ? whole_file : shard_files[k]).push_back({i, k, name});
    }
  }
}

SHARDLIB_BODY std::vector<NamedBox> SavePlan::boxes_of(Listing const& listing,
                                                       std::span<Item const> file) const {
  std::vector<NamedBox> boxes;
  for (auto const& [tensor, piece, name] : file) {
    boxes.push_back({name, listing.tensors[tensor].stored_dtype, pieces[tensor][piece].box});
  }
  return boxes;
}

SHARDLIB_BODY std::vector<Piece> SavePlan::pieces_to_write(HeldTensor const& tensor, int rank) {
  if (is_saved_whole(tensor) || tensor.shape.numel() == 0) {
    return rank == 0 ? std::vector<Piece>{{Box::whole(tensor.shape)}} : std::vector<Piece>{};
  }
  std::vector<Piece> primary = pieces_of(tensor.shards);
  std::erase_if(primary, [](Piece const& piece) { return !piece.primary; });
  return primary;
}

}  // namespace shardlib::detail
