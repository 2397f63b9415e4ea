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
  /// A box that this rank writes, and the pieces that make it up. One that other ranks bring has
  /// none.
  struct Block {
    Box box;
    std::vector<Piece> pieces{};
  };

  /// The block `block` of tensor `tensor`, under one of its names.
  struct Item {
    std::size_t tensor;
    std::size_t block;
    std::string name;
  };

  SavePlan() = default;

  /// A file holds one box of a name, so a tensor's k-th block goes in the k-th file.
  SavePlan(Listing const& listing, int rank);
  [[nodiscard]] std::vector<StoredPiece> pieces_in(Listing const& listing,
                                                   std::span<Item const> file) const;

  /// The blocks of each tensor of the listing.
  std::vector<std::vector<Block>> blocks;
  std::vector<std::vector<Item>> shard_files;
  std::vector<Item> whole_file;

 private:
  void split_long_files();
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/save_plan.ipp>
#endif
