#pragma once

#include <shardlib/checkpoint/disk/export_folder.hpp>
#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/checkpoint/format/model_folder.hpp>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

namespace shardlib::detail {

SHARDLIB_BODY ExportFolder::~ExportFolder() {
  std::error_code ignored;
  if (!staging_name_.empty()) std::filesystem::remove_all(folder_ / staging_name_, ignored);
  lock_.reset();
  for (auto made = made_.rbegin(); made != made_.rend(); ++made) ::rmdir(made->c_str());
}

SHARDLIB_BODY std::string ExportFolder::begin() {
  if (folder_.empty()) throw UsageError("the folder's path is empty. Use \".\" for this one.");
  revalidate(folder_);
  if (is_checkpoint(folder_)) {
    throw FileError(quote_path(folder_), " is a checkpoint. Export to a folder of its own.");
  }
  made_ = make_folders(folder_);
  lock();
  require_replaceable(index_name);
  clear_leftovers();
  std::string staging = folder_ / concat(staging_prefix, "XXXXXX");
  if (::mkdtemp(staging.data()) == nullptr) fail_to("write in the folder", folder_);
  staging_name_ = Path{staging}.filename();
  for (char const* const part : {"new", "old"}) {
    Path const path = Path{staging} / part;
    if (::mkdir(path.c_str(), 0777) != 0) fail_to("create the folder", path);
  }
  return staging_name_;
}

SHARDLIB_BODY File ExportFolder::create(std::string_view name) {
  require_replaceable(name);
  if (name != weights_name) side_files_.emplace_back(name);
  Path const path = staged(folder_, staging_name_, name);
  make_folders(path.parent_path());
  return File::create(path);
}

SHARDLIB_BODY void ExportFolder::commit() {
  for (Path const& made : made_) sync_folder(made / "..");
  // One time of writing is how a later export tells these files from those that the user adds.
  auto const now = std::filesystem::file_time_type::clock::now();
  std::error_code ignored;
  for (std::string const& name : side_files_)
    last_write_time(staged(folder_, staging_name_, name), now, ignored);
  last_write_time(staged(folder_, staging_name_, weights_name), now, ignored);
  try {
    // The weights come last, so whoever finds the new ones finds their side files.
    for (std::string const& name : retired_) {
      if (std::ranges::count(side_files_, name) == 0) set_aside(name);
    }
    for (std::string const& name : side_files_) replace(name);
    replace(weights_name);
    retire_index();
  } catch (...) {
    roll_back();
    throw;
  }
  made_.clear();
  remove_shards_named_by(kept(index_name));
}

SHARDLIB_BODY void ExportFolder::lock() {
  lock_ = FileLock::try_to_take(folder_ / ".shardlib-export.lock");
  if (lock_) return;
  made_.clear();
  throw FileError("another export is writing to ", quote_path(folder_),
                  ". Wait for it, or use another folder.");
}

SHARDLIB_BODY void ExportFolder::require_replaceable(std::string_view name) const {
  std::error_code ignored;
  if (std::filesystem::is_directory(std::filesystem::symlink_status(folder_ / name, ignored))) {
    throw FileError(quote_path(folder_ / name), " is a folder, where an export needs a file. ",
                    "Move it away.");
  }
}

SHARDLIB_BODY void ExportFolder::clear_leftovers() const {
  for (std::string const& name : list_folder(folder_)) {
    if (!name.starts_with(staging_prefix)) continue;
    // An export that had retired the index was committed, and had only this left to do.
    if (!is_present(folder_ / index_name)) {
      remove_shards_named_by(folder_ / name / "old" / index_name);
    }
    std::error_code ignored;
    std::filesystem::remove_all(folder_ / name, ignored);
  }
}

SHARDLIB_BODY void ExportFolder::replace(std::string_view name) {
  namespace fs = std::filesystem;
  Path const target = folder_ / name;
  Path const fresh = staged(folder_, staging_name_, name);
  make_folders(kept(name).parent_path());
  std::ranges::copy(make_folders(target.parent_path()), std::back_inserter(made_));
  std::error_code error;
  fs::file_status const old = fs::symlink_status(target, error);
  if (fs::is_regular_file(old)) fs::permissions(fresh, old.permissions(), error);
  if (fs::exists(old) && ::linkat(AT_FDCWD, target.c_str(), AT_FDCWD, kept(name).c_str(), 0) != 0 &&
      name != weights_name) {  // without hard links, small files are copied
    fs::copy(target, kept(name), fs::copy_options::copy_symlinks, error);
    if (error) fail_to("keep a copy of", target, error.value());
  }
  if (std::rename(fresh.c_str(), target.c_str()) != 0) fail_to("replace", target);
  changes_.push_back({std::string{name}, fs::exists(old)});
  if (Path{name}.has_parent_path()) sync_folder(target.parent_path());
}

SHARDLIB_BODY void ExportFolder::set_aside(std::string_view name) {
  make_folders(kept(name).parent_path());
  if (std::rename((folder_ / name).c_str(), kept(name).c_str()) != 0)
    fail_to("remove", folder_ / name);
  changes_.push_back({std::string{name}, true});
}

SHARDLIB_BODY void ExportFolder::retire_index() {
  sync_folder(folder_);
  if (!is_present(folder_ / index_name)) return;
  set_aside(index_name);
  sync_folder(folder_);
}

SHARDLIB_BODY void ExportFolder::roll_back() const {
  for (auto change = changes_.rbegin(); change != changes_.rend(); ++change) {
    Path const target = folder_ / change->name;
    std::error_code ignored;
    if (change->existed) {
      std::filesystem::rename(kept(change->name), target, ignored);
    } else {
      std::filesystem::remove(target, ignored);
    }
  }
}

SHARDLIB_BODY void ExportFolder::remove_shards_named_by(Path const& index) const {
  if (!is_present(index)) return;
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
