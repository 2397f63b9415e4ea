#pragma once

#include <shardlib/checkpoint/disk/staging_folder.hpp>
#include <shardlib/checkpoint/format/manifest.hpp>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <random>
#include <set>
#include <string>
#include <vector>

namespace shardlib::detail {

SHARDLIB_BODY Path resolved(Path const& path) {
  if (path.empty()) throw UsageError("the checkpoint's path is empty. Give it a folder's name.");
  std::error_code error;
  Path const whole = std::filesystem::absolute(path, error);
  Path const real = error ? whole : std::filesystem::weakly_canonical(whole, error);
  if (error) fail_to("find", path, error.value());
  return real.has_filename() ? real : real.parent_path();
}

SHARDLIB_BODY Path hidden_beside(Path const& path, std::string_view suffix) {
  return path.parent_path() / concat('.', path.filename().native(), suffix);
}

inline Path fresh_staging_path(Path const& path) {
  std::random_device random;
  return hidden_beside(path, concat(saving_mark, random(), random()));
}

SHARDLIB_BODY Path readable_path(Path const& path) {
  std::error_code ignored;
  revalidate(path);
  if (path.empty() || std::filesystem::exists(path, ignored)) return path;
  Path const aside = hidden_beside(resolved(path), replaced_suffix);
  return is_present(aside) ? aside : path;
}

inline void rename_entry(Path const& from, Path const& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0)
    fail_to(concat("move ", quote_path(from), " to"), to);
}

/// What stays is a leftover, which a later save clears.
inline void remove_quietly(Path const& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

SHARDLIB_BODY void remove_checkpoint(Path const& path) {
  Path const doomed = fresh_staging_path(path);
  rename_entry(path, doomed);
  sync_folder(path.parent_path());
  remove_quietly(doomed);
}

SHARDLIB_BODY void require_only_checkpoint(Path const& path) {
  std::error_code ignored;
  bool const is_folder = std::filesystem::is_directory(path, ignored);
  std::vector<std::string> names = is_folder ? list_folder(path) : std::vector<std::string>{};
  std::erase_if(names,
                [](auto const& name) { return name == ".DS_Store" || name.starts_with("._"); });
  if (is_folder && names.empty()) return;
  if (!is_checkpoint(path)) {
    throw FileError(quote_path(path),
                    " exists and is not a checkpoint, so a save will not replace ",
                    "it. Use another path, or move it away.");
  }
  Manifest manifest;
  try {
    manifest = read_manifest(path);
  } catch (FileError const& error) {
    throw FileError("a save will not replace ", quote_path(path), ", because ", error.message(),
                    " Or move the folder away.");
  }
  for (std::string const& name : names) {
    if (name == manifest_name || manifest.files.contains(name)) continue;
    throw FileError(quote_path(path / name),
                    " is not part of the checkpoint there, and a save would ",
                    "delete it. Use another path, or move it away.");
  }
}

SHARDLIB_BODY std::optional<std::string> owner_of_leftover(std::string_view name) {
  std::size_t mark = name.rfind(saving_mark);
  for (std::string_view const suffix : {replaced_suffix, lock_suffix}) {
    if (name.ends_with(suffix)) mark = name.size() - suffix.size();
  }
  if (!name.starts_with('.') || mark == 0 || mark == std::string::npos) return std::nullopt;
  return std::string{name.substr(1, mark - 1)};
}

/// @pre The caller holds the checkpoint's lock.
inline void clear_leftovers_of(Path const& checkpoint) {
  for (std::string const& name : list_folder(checkpoint.parent_path())) {
    Path const leftover = checkpoint.parent_path() / name;
    std::error_code ignored;
    if (!name.starts_with('.') || owner_of_leftover(name) != checkpoint.filename() ||
        !is_directory(symlink_status(leftover, ignored)))
      continue;
    if (!name.ends_with(replaced_suffix)) {
      remove_quietly(leftover);
    } else if (is_present(checkpoint)) {
      Path const doomed = fresh_staging_path(checkpoint);
      rename_entry(leftover, doomed);
      remove_quietly(doomed);
    } else {
      rename_entry(leftover, checkpoint);
    }
  }
}

SHARDLIB_BODY void clear_leftovers(Path const& folder, Callback<bool(std::string_view)> concerns) {
  std::set<std::string> owners;
  for (std::string const& name : list_folder(folder)) {
    if (auto owner = owner_of_leftover(name); owner && concerns(*owner))
      owners.insert(std::move(*owner));
  }
  for (std::string const& owner : owners) {
    if (auto const lock = FileLock::try_to_take(hidden_beside(folder / owner, lock_suffix)))
      clear_leftovers_of(folder / owner);
  }
}

SHARDLIB_BODY StagingFolder::StagingFolder(Path const& target)
    : target_{resolved(target)}, path_{fresh_staging_path(target_)} {
  std::error_code ignored;
  if (std::filesystem::equivalent(target_, ".", ignored)) {
    throw FileError(quote_path(target),
                    " is the working folder, which a save would replace. Use a ",
                    "folder inside it.");
  }
  for (Path const& made : make_folders(target_.parent_path())) sync_folder(made.parent_path());
  lock_ = FileLock::try_to_take(hidden_beside(target_, lock_suffix));
  if (!lock_)
    throw FileError("another save is writing ", quote_path(target),
                    ". Wait for it, or give each job and each group a path of its own.");
  clear_leftovers_of(target_);
  if (is_present(target_)) require_only_checkpoint(target_);
  if (::mkdir(path_.c_str(), 0777) != 0) fail_to("create a folder beside", target_);
}

SHARDLIB_BODY StagingFolder::~StagingFolder() {
  if (!is_published_) remove_quietly(path_);
  if (!replaced_.empty()) remove_quietly(replaced_);
}

SHARDLIB_BODY void StagingFolder::publish() {
  sync_folder(path_);
  bool const replaces = is_present(target_);
  if (replaces) require_only_checkpoint(target_);
  bool const was_set_aside = replaces && !exchange();
  if (was_set_aside) replace_in_two_steps();
  if (!replaces) rename_entry(path_, target_);
  is_published_ = true;
  sync_folder(target_.parent_path());  // the old one stays until the new one is sure to be found
                                       // after a power cut
  if (!replaces) return;
  Path const doomed = fresh_staging_path(target_);
  if (std::rename((was_set_aside ? aside() : path_).c_str(), doomed.c_str()) == 0)
    replaced_ = doomed;
}

SHARDLIB_BODY bool StagingFolder::exchange() const {
  if (::renameat2(AT_FDCWD, path_.c_str(), AT_FDCWD, target_.c_str(), RENAME_EXCHANGE) == 0)
    return true;
  if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP) fail_to("replace", target_);
  return false;
}

SHARDLIB_BODY void StagingFolder::replace_in_two_steps() const {
  rename_entry(target_, aside());
  try {
    rename_entry(path_, target_);
  } catch (FileError const&) {
    std::rename(aside().c_str(), target_.c_str());
    throw;
  }
}

}  // namespace shardlib::detail
