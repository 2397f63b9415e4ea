#pragma once

#include <shardlib/tensor/mover.hpp>

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardlib {

/// Small files by name, with their contents.
using SideFiles = std::map<std::string, std::string>;

/// Maps a name to another, or to nothing, which leaves that name out.
using Rename = std::function<std::optional<std::string>(std::string const&)>;

/// Every rank gives the same options.
struct SaveOptions {
  /// Small files to write beside the tensors, such as config.json.
  SideFiles files{};
  /// About the most memory that a rank takes beside its state.
  std::size_t staging_bytes = detail::default_staging_bytes;
};

/// Every rank gives the same options.
struct LoadOptions {
  /// If this is off, missing and unexpected names are only reported. A wrong shape is always an
  /// error.
  bool strict = true;
  /// Maps a stored name to the state's.
  Rename rename{};
  /// Names to pass over, both in the state and, after `rename`, in what is stored.
  std::function<bool(std::string const&)> drop{};
  /// Read everything twice, so that a damaged value leaves the state unchanged, and not unusable.
  bool verify_first = false;
  /// About the most memory that a rank takes beside its state.
  std::size_t staging_bytes = detail::default_staging_bytes;
};

/// The names that did not match. Both lists are empty after a strict load.
struct LoadReport {
  /// Entries of the state that are not stored, and so were left as they were.
  std::vector<std::string> missing;
  /// Stored entries that the state lacks, and so were not loaded.
  std::vector<std::string> unexpected;
};

/// Which checkpoints a run folder keeps.
struct KeepOptions {
  /// How many to keep, counting back from the one just saved. Zero keeps every checkpoint.
  int last = 0;
  /// The name of a number that every save has as a `value`. The checkpoint where it is best is kept
  /// too.
  std::string best_by{};
  bool higher_is_better = false;  ///< Which end is best. The default suits a loss.
};

}  // namespace shardlib
