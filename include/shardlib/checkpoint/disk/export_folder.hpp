#pragma once

#include <shardlib/checkpoint/disk/file.hpp>
#include <shardlib/checkpoint/disk/file_lock.hpp>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Replaces the weights and side files of a folder: all of them or, on an error, none.
///
/// New files are written in a staging folder inside it, which is on the same file system whatever
/// the folder is. Destruction removes that, and the folders that were made for nothing.
class ExportFolder {
 public:
  static constexpr std::string_view staging_prefix = ".shardlib-export-";

  /// Where a new file is written.
  static Path staged(Path const& folder, std::string_view staging_name, std::string_view name) {
    return folder / staging_name / "new" / name;
  }

  /// Touches nothing until `begin`.
  explicit ExportFolder(Path folder) : folder_{std::move(folder)} {}
  ExportFolder(ExportFolder const&) = delete;
  ExportFolder& operator=(ExportFolder const&) = delete;

  ~ExportFolder();

  [[nodiscard]] Path const& path() const { return folder_; }

  /// Makes the folder and the staging folder, and returns the latter's name.
  std::string begin();

  /// An empty file that `commit` will put in place. The caller flushes it.
  [[nodiscard]] File create(std::string_view name);
  /// Has `commit` remove a file of the model that is being replaced, unless there is a new one.
  void retire(std::string name) { retired_.push_back(std::move(name)); }

  void commit();

 private:
  struct Change {
    std::string name;
    bool existed;
  };

  [[nodiscard]] Path kept(std::string_view name) const {
    return folder_ / staging_name_ / "old" / name;
  }

  /// Keeps a live export's files from being taken for leftovers.
  void lock();
  void require_replaceable(std::string_view name) const;
  void clear_leftovers() const;

  /// Keeps the old file under a second name, so the first never goes missing. A link is replaced,
  /// and what it leads to is left alone.
  void replace(std::string_view name);

  void set_aside(std::string_view name);

  /// An index outranks the new file, so its going is the commit. The new file is durable first.
  void retire_index();
  void roll_back() const;

  /// The export is complete, so neither a damaged index nor a file that stays is an error.
  void remove_shards_named_by(Path const& index) const;

  /// Whatever an index says, only weight files go, and none that is behind a link to a folder.
  [[nodiscard]] bool is_stale_shard(Path const& file) const;

  Path folder_;
  std::vector<Path> made_;
  std::unique_ptr<FileLock> lock_;
  std::string staging_name_;
  std::vector<std::string> side_files_;
  std::vector<std::string> retired_;
  std::vector<Change> changes_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/export_folder.ipp>
#endif
