#pragma once

#include <shardlib/storage/staging_folder.hpp>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Replaces the weights and side files of a model's folder: all of them or, on an error, none.
/// The staging folder lies inside it, and so is on the same file system even under a mount point.
class ExportFolder {
 public:
  /// Makes the folder if need be.
  /// @throws FileError if it is a checkpoint, or another export is writing to it.
  explicit ExportFolder(Path const& folder);

  [[nodiscard]] Path const& path() const { return folder_; }
  [[nodiscard]] std::string staging_name() const { return staging_.path().filename(); }

  /// Makes an empty file that `commit` will put in place. The caller flushes it.
  [[nodiscard]] File create(std::string_view name);
  /// Has `commit` remove a file of the model that is being replaced, unless there is a new one.
  void retire(std::string name) { retired_.push_back(std::move(name)); }

  void commit();

 private:
  static Path checked(Path const& folder);
  static void require_no_folder(Path const& path);

  /// Removes the weight files of the index that a staging folder has retired. That export is
  /// complete, so neither a damaged index nor a file that stays is an error.
  void remove_stale_shards(Path const& staging) const;

  /// Whatever an index says, only weight files go, and none that is behind a link to a folder.
  [[nodiscard]] bool is_stale_shard(Path const& file) const;

  Path folder_;
  std::vector<std::string> side_files_;
  std::vector<std::string> retired_;
  StagingFolder staging_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/export_folder.ipp>
#endif
