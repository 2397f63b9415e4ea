#pragma once

#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/steps/load_plan.hpp>
#include <shardlib/tensor/copier.hpp>

#include <optional>
#include <span>
#include <vector>

namespace shardlib::detail {

/// One rank's reading. Only one call here is collective.
class Loader {
 public:
  /// `scaled_tile` is that of the state's own view, if it has one.
  Loader(AnyGroup const& group, TensorIndex const& index, LoadOptions const& options,
         std::optional<Shape> const& scaled_tile)
      : group_{&group},
        index_{&index},
        options_{&options},
        reader_{index, options.staging_bytes, scaled_tile},
        copier_{group, options.staging_bytes / 2} {}

  /// Throws for all that can be found wrong before a write. `verifies` has it read the values too.
  void check(LoadPlan::Match const& match, bool verifies);
  /// Collective, after every rank's checks. See Note [Shared CRCs].
  void settle_crcs(std::span<LoadPlan::Match const> matches);
  void fill(LoadPlan::Match const& match);

 private:
  /// Throws unless two stored tensors that fill one held tensor are equal.
  void compare(ListedTensor const& held, StoredTensor const& first, StoredTensor const& other);

  /// Reads boxes, and lays them end to end.
  [[nodiscard]] std::vector<std::byte> packed(StoredTensor const& tensor,
                                              std::span<Box const> boxes, DType dtype);

  AnyGroup const* group_;
  TensorIndex const* index_;
  LoadOptions const* options_;
  FileReader reader_;
  Copier copier_;
  CrcTally tally_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/loader.ipp>
#endif
