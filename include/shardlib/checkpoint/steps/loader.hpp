#pragma once

#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/steps/load_plan.hpp>
#include <shardlib/tensor/copier.hpp>

#include <optional>
#include <span>
#include <vector>

namespace shardlib::detail {

/// One rank's reading. Nothing here is collective.
class Loader {
 public:
  /// `scaled_tile` is that of the state's own view, if it has one.
  Loader(AnyGroup const& group, TensorIndex const& index, std::size_t staging_bytes,
         std::optional<Shape> const& scaled_tile)
      : index_{&index},
        reader_{index, staging_bytes, scaled_tile},
        copier_{group, staging_bytes / 2},
        stream_{group.stream()},
        batch_bytes_{staging_bytes / 4} {}

  /// Throws for all that can be found wrong before a write. `verifies` has it read the values too.
  void check(LoadPlan::Match const& match, bool verifies);
  void fill(LoadPlan::Match const& match);

 private:
  /// Throws unless two stored tensors that fill one held tensor are equal.
  void compare(ListedTensor const& held, StoredTensor const& first, StoredTensor const& other);

  /// Reads boxes, and lays them end to end.
  [[nodiscard]] std::vector<std::byte> packed(StoredTensor const& tensor,
                                              std::span<Box const> boxes, DType dtype);

  TensorIndex const* index_;
  FileReader reader_;
  Copier copier_;
  NativeStream stream_;
  std::size_t batch_bytes_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/loader.ipp>
#endif
