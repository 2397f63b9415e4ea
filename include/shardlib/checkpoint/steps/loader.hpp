#pragma once

#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/steps/load_plan.hpp>
#include <shardlib/tensor/piece.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// One rank's reading. Nothing here is collective.
class Loader {
 public:
  Loader(TensorIndex const& index, LoadOptions const& options)
      : index_{&index}, options_{&options} {}

  /// Throws for all that can be found wrong before a write. `verifies` has it read the values too.
  void check(LoadPlan::Match const& match, bool verifies);
  void fill(AnyGroup const& group, LoadPlan::Match const& match);

 private:
  /// Cuts and groups pieces so that each batch, as `dtype`, fits in a buffer. Only if that is the
  /// pieces' own dtype do the batches' addresses mean anything.
  void for_each_batch(std::span<Piece const> pieces, DType dtype,
                      Callback<void(std::span<Piece const>)> visit) const;

  /// Reads the boxes of a batch into `buffer`, end to end, and returns where they are.
  std::vector<Piece> stage(StoredTensor const& tensor, std::span<Piece const> batch, DType dtype,
                           std::vector<std::byte>& buffer) const;
  void compare(LoadPlan::Match const& match, StoredTensor const& other,
               std::span<Piece const> pieces);

  TensorIndex const* index_;
  LoadOptions const* options_;
  std::vector<std::byte> staged_;
  std::vector<std::byte> compared_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/loader.ipp>
#endif
