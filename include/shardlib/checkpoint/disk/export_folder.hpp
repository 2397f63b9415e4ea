#pragma once

#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/storage/staging_folder.hpp>

#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// Note [Replacing weights]
// A reader must find the old weights or the new, whenever the writer dies. So no file that the
// folder's index names is ever replaced: new files go beside the old, the index is renamed over its
// forerunner, and only then do the old files go. If the new files need the old ones' names, that is
// done twice. They are first published under second names, which frees the first.
//
// The staging folder keeps each index, old or new, until the end. From those the next export tells
// which files a killed one has left unused.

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

  /// Where writers create the weight files, given the folder as they see it.
  static Path new_files_in(Path const& folder, std::string_view staging_name) {
    return StagingFolder::new_file(folder / staging_name, "").parent_path();
  }

  /// Says which weight files `commit` will find there, and makes room for them. With no more than
  /// one in the index, that is model.safetensors.
  void expect_weights(WeightIndex index, std::uint64_t total_bytes);

  /// Writes a file that `commit` will put in place.
  void add_side_file(std::string const& name, std::string_view content);

  /// @{
  /// These have `commit` remove a file of the model that is being replaced, unless there is a new
  /// one. Side files go before the new weights come, and weights afterwards.
  void retire_side_file(std::string name) { retired_side_files_.insert(std::move(name)); }
  void retire_weights(std::string name) { retired_weights_.insert(std::move(name)); }
  /// @}

  /// See Note [Replacing weights].
  /// @pre The weight files are durable.
  void commit();

 private:
  using Stage = StagingFolder::Stage;

  static Path checked(Path const& folder);
  static void require_no_folder(Path const& path);

  void write_staged(std::string_view name, std::string_view content) const;

  /// Stages the index, and adds the stages that publish it and its files.
  void stage_index(WeightIndex const& index, std::string_view staged, std::vector<Stage>& stages);
  /// Gives the staged weight files second names, and returns their index.
  [[nodiscard]] WeightIndex under_second_names();
  [[nodiscard]] std::vector<std::string> unless_written(std::set<std::string> names) const;

  /// The weight files that an index names. Whatever it says, they are safetensors files of this
  /// folder, and none is behind a link to a folder. A damaged index has none.
  [[nodiscard]] std::set<std::string> removable_files_of(Path const& index) const;
  void clear_after_killed_export(Path const& staging) const;

  Path folder_;
  WeightIndex index_;
  std::uint64_t total_bytes_ = 0;
  std::vector<std::string> side_files_;
  std::set<std::string> retired_side_files_;
  std::set<std::string> retired_weights_;
  StagingFolder staging_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/export_folder.ipp>
#endif
