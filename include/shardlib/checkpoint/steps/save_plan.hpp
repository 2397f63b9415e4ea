#pragma once

#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/checkpoint/steps/listing.hpp>
#include <shardlib/tensor/piece.hpp>

#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

inline bool is_saved_whole(HeldTensor const& tensor) { return tensor.view.kind == ViewKind::full; }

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
  SavePlan(Listing const& listing, int rank) {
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

  [[nodiscard]] std::vector<NamedBox> boxes_of(Listing const& listing,
                                               std::span<Item const> file) const {
    std::vector<NamedBox> boxes;
    for (auto const& [tensor, piece, name] : file) {
      boxes.push_back({name, listing.tensors[tensor].stored_dtype, pieces[tensor][piece].box});
    }
    return boxes;
  }

  /// By tensor.
  std::vector<std::vector<Piece>> pieces;
  std::vector<std::vector<Item>> shard_files;
  std::vector<Item> whole_file;

 private:
  static std::vector<Piece> pieces_to_write(HeldTensor const& tensor, int rank) {
    if (is_saved_whole(tensor) || tensor.shape.numel() == 0) {
      return rank == 0 ? std::vector<Piece>{{Box::whole(tensor.shape)}} : std::vector<Piece>{};
    }
    std::vector<Piece> primary = pieces_of(tensor.shards);
    std::erase_if(primary, [](Piece const& piece) { return !piece.primary; });
    return primary;
  }
};

}  // namespace shardlib::detail
