#pragma once

#include <shardlib/checkpoint/disk/checkpoint_folder.hpp>
#include <shardlib/checkpoint/disk/export_folder.hpp>
#include <shardlib/checkpoint/disk/model_folder.hpp>

#include <algorithm>
#include <filesystem>

namespace shardlib::detail {

SHARDLIB_BODY ExportFolder::ExportFolder(Path const& folder)
    : folder_{checked(folder)},
      staging_{folder / "shardlib-export",
               concat("another export is writing to ", quote_path(folder),
                      ". Wait for it, or use another folder."),
               [this](Path const& leftover) { remove_stale_shards(leftover); }} {}

SHARDLIB_BODY Path ExportFolder::checked(Path const& folder) {
  if (folder.empty()) throw UsageError("the folder's path is empty. Use \".\" for this one.");
  revalidate(folder);
  if (is_checkpoint(folder))
    throw FileError(quote_path(folder), " is a checkpoint. Export to a folder of its own.");
  require_no_folder(folder / index_name);
  return folder;
}

SHARDLIB_BODY void ExportFolder::require_no_folder(Path const& path) {
  std::error_code ignored;
  if (!is_directory(symlink_status(path, ignored))) return;
  throw FileError(quote_path(path), " is a folder, where an export needs a file. Move it away.");
}

SHARDLIB_BODY File ExportFolder::create(std::string_view name) {
  require_no_folder(folder_ / name);
  if (name != weights_name) side_files_.emplace_back(name);
  return staging_.create(name);
}

SHARDLIB_BODY void ExportFolder::commit() {
  StagingFolder::FileChanges changes{retired_, side_files_, {}};
  std::erase_if(changes.removed_first,
                [&](auto const& name) { return std::ranges::count(side_files_, name) > 0; });
  // The weights come last, so whoever finds the new ones finds their side files.
  changes.written.emplace_back(weights_name);
  // An index outranks the new weights, so removing it is the commit.
  if (is_present(folder_ / index_name)) changes.removed_last.emplace_back(index_name);
  // One time of writing is how a later export tells these files from those that the user adds.
  auto const now = std::filesystem::file_time_type::clock::now();
  std::error_code ignored;
  for (std::string const& name : changes.written)
    last_write_time(StagingFolder::new_file(staging_.path(), name), now, ignored);
  staging_.publish_files(changes);
  remove_stale_shards(staging_.path());
}

SHARDLIB_BODY void ExportFolder::remove_stale_shards(Path const& staging) const {
  Path const index = StagingFolder::old_file(staging, index_name);
  if (!is_present(index) || is_present(folder_ / index_name)) return;
  ignoring_errors([&] {
    // A relative link was made for the folder that it has left.
    Path const readable =
        std::filesystem::is_symlink(index) ? folder_ / std::filesystem::read_symlink(index) : index;
    for (auto const& entry : read_index(readable)) {
      Path const file = Path{entry.first}.lexically_normal();
      if (is_stale_shard(file)) ::unlink((folder_ / file).c_str());
    }
  });
}

SHARDLIB_BODY bool ExportFolder::is_stale_shard(Path const& file) const {
  if (!file.native().ends_with(safetensors_suffix) || file == weights_name) return false;
  if (std::ranges::find(side_files_, file.native()) != side_files_.end()) return false;
  for (Path parent = file.parent_path(); !parent.empty(); parent = parent.parent_path()) {
    if (std::filesystem::is_symlink(folder_ / parent)) return false;
  }
  return true;
}

}  // namespace shardlib::detail
