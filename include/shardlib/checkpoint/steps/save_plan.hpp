#pragma once

#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/checkpoint/listing.hpp>
#include <shardlib/tensor/piece.hpp>

#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

inline bool is_saved_whole(ListedTensor const& tensor) {
  return tensor.view.kind == ViewKind::full;
}

/// What one rank writes, and into which of its files. It needs no other rank.
struct SavePlan {
  /// The piece `piece` of tensor `tensor`, under one of its names.
  struct Item {
    std::size_t tensor;
    std::size_t piece;
    std::string name;
  };

  SavePlan() = default;

  /// A file holds one box of a name, so a tensor's k-th piece goes in the k-th file.
  SavePlan(Listing const& listing, int rank);
  [[nodiscard]] std::vector<StoredPiece> pieces_in(Listing const& listing,
                                                   std::span<Item const> file) const;

  /// The pieces that this rank writes, for each tensor of the listing.
  std::vector<std::vector<Piece>> pieces;
  std::vector<std::vector<Item>> shard_files;
  std::vector<Item> whole_file;

 private:
  void split_long_files();
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/save_plan.ipp>
#endif
