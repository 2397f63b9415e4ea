#pragma once

#include <shardlib/storage/staging_folder.hpp>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <random>
#include <set>
#include <string>
#include <vector>

namespace shardlib::detail {

SHARDLIB_BODY Path resolved(Path const& path) {
  if (path.empty()) throw UsageError("the path to write is empty. Give it a name.");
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

/// Ignores errors: whatever stays is a leftover, which a later writer clears.
inline void remove_quietly(Path const& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

/// Renames a new file over `target`, and gives it the permissions of the file that was there.
inline void move_into_place(Path const& fresh, Path const& target) {
  std::error_code ignored;
  auto const old = symlink_status(target, ignored);
  if (is_regular_file(old)) permissions(fresh, old.permissions(), ignored);
  if (std::rename(fresh.c_str(), target.c_str()) != 0) fail_to("replace", target);
}

SHARDLIB_BODY void publish_file(Path const& path, std::string_view content) {
  std::error_code ignored;
  if (is_present(path) && !is_regular_file(path, ignored)) {
    std::ofstream stream{path, std::ios::binary};
    if (!(stream << content << std::flush)) fail_to("write to", path);
    return;
  }
  Path const target = resolved(path);
  Path const fresh = fresh_staging_path(target);
  try {
    write_small_file(fresh, content);
    move_into_place(fresh, target);
  } catch (FileError const& error) {
    remove_quietly(fresh);
    throw FileError("cannot write ", quote_path(path), ": ", error.message());
  }
  sync_folder(target.parent_path());
}

SHARDLIB_BODY void unpublish(Path const& path) {
  Path const doomed = fresh_staging_path(path);
  rename_entry(path, doomed);
  sync_folder(path.parent_path());
  remove_quietly(doomed);
}

SHARDLIB_BODY std::optional<std::string> owner_of_leftover(std::string_view name) {
  std::size_t mark = name.rfind(saving_mark);
  for (std::string_view const suffix : {replaced_suffix, lock_suffix}) {
    if (name.ends_with(suffix)) mark = name.size() - suffix.size();
  }
  if (!name.starts_with('.') || mark == 0 || mark == std::string::npos) return std::nullopt;
  return std::string{name.substr(1, mark - 1)};
}

/// @pre The caller holds the target's lock.
inline void clear_leftovers_of(Path const& target, Callback<void(Path const&)> before_clearing) {
  for (std::string const& name : list_folder(target.parent_path())) {
    Path const leftover = target.parent_path() / name;
    std::error_code ignored;
    if (owner_of_leftover(name) != target.filename() ||
        !is_directory(symlink_status(leftover, ignored)))
      continue;
    if (!name.ends_with(replaced_suffix)) {
      before_clearing(leftover);
      remove_quietly(leftover);
    } else if (is_present(target)) {
      Path const doomed = fresh_staging_path(target);
      rename_entry(leftover, doomed);
      remove_quietly(doomed);
    } else {
      rename_entry(leftover, target);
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
      clear_leftovers_of(folder / owner, [](Path const& /*leftover*/) {});
  }
}

SHARDLIB_BODY StagingFolder::StagingFolder(Path target)
    : target_{std::move(target)},
      parent_{target_.parent_path()},
      path_{fresh_staging_path(target_)},
      made_{make_folders(parent_)} {}

SHARDLIB_BODY StagingFolder::StagingFolder(Path target, std::string_view if_busy,
                                           Callback<void(Path const&)> before_clearing)
    : StagingFolder{std::move(target)} {
  lock_ = FileLock::try_to_take(hidden_beside(target_, lock_suffix));
  if (!lock_) throw FileError(if_busy);
  clear_leftovers_of(target_, before_clearing);
  if (::mkdir(path_.c_str(), 0777) != 0) fail_to("write in the folder", parent_);
}

SHARDLIB_BODY StagingFolder::~StagingFolder() {
  if (!stays_) remove_quietly(path_);
  if (!replaced_.empty()) remove_quietly(replaced_);
  lock_.reset();
  // A folder that holds anything stays, whether this or another job has put it there.
  for (auto made = made_.rbegin(); made != made_.rend(); ++made) ::rmdir(made->c_str());
}

SHARDLIB_BODY void StagingFolder::sync_made_folders() const {
  for (Path const& made : made_) sync_folder(made / "..");
}

SHARDLIB_BODY void StagingFolder::publish(Callback<void(Path const&)> require_replaceable) {
  sync_made_folders();
  sync_folder(path_);
  bool const replaces = is_present(target_);
  if (replaces) require_replaceable(target_);
  bool const was_set_aside = replaces && !exchange();
  if (was_set_aside) replace_in_two_steps();
  if (!replaces) rename_entry(path_, target_);
  stays_ = true;
  // The old folder stays until the new one is sure to be found after a power cut.
  sync_folder(parent_);
  if (!replaces) return;
  Path const old = was_set_aside ? hidden_beside(target_, replaced_suffix) : path_;
  Path const doomed = fresh_staging_path(target_);
  if (std::rename(old.c_str(), doomed.c_str()) == 0) replaced_ = doomed;
}

SHARDLIB_BODY bool StagingFolder::exchange() const {
  if (::renameat2(AT_FDCWD, path_.c_str(), AT_FDCWD, target_.c_str(), RENAME_EXCHANGE) == 0)
    return true;
  if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP) fail_to("replace", target_);
  return false;
}

SHARDLIB_BODY void StagingFolder::replace_in_two_steps() const {
  Path const aside = hidden_beside(target_, replaced_suffix);
  rename_entry(target_, aside);
  try {
    rename_entry(path_, target_);
  } catch (FileError const&) {
    std::rename(aside.c_str(), target_.c_str());
    throw;
  }
}

inline bool try_to_link(Path const& from, Path const& to) {
  return ::linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), 0) == 0;
}

inline void copy_entry(Path const& from, Path const& to) {
  std::error_code error;
  std::filesystem::copy(from, to, std::filesystem::copy_options::copy_symlinks, error);
  if (error) fail_to("keep a copy of", from, error.value());
}

SHARDLIB_BODY void StagingFolder::duplicate(std::string_view name,
                                            std::string_view second_name) const {
  Path const second = new_file(path_, second_name);
  if (try_to_link(new_file(path_, name), second)) return;
  copy_entry(new_file(path_, name), second);
  File::open(second).sync();
}

SHARDLIB_BODY void StagingFolder::publish_files(std::span<Stage const> stages) {
  sync_made_folders();
  try {
    for (Stage const& stage : stages) {
      for (std::string const& name : stage.removed) remove_file(name);
      for (Stage::Written const& file : stage.written) replace_file(file);
      sync_folder(parent_);
    }
  } catch (...) {
    stays_ = !roll_back();
    throw;
  }
}

SHARDLIB_BODY void StagingFolder::replace_file(Stage::Written const& file) {
  Path const target = parent_ / file.name;
  Path kept = is_present(target) ? old_file(path_, file.staged) : Path{};
  std::ranges::copy(make_folders(target.parent_path()), std::back_inserter(made_));
  make_folders(kept.parent_path());
  if (!kept.empty() && !try_to_link(target, kept)) {
    if (file.without_links == Stage::WithoutLinks::copy) copy_entry(target, kept);
    if (file.without_links == Stage::WithoutLinks::set_aside) {
      remove_file(file.name);
      kept.clear();
    }
  }
  move_into_place(new_file(path_, file.staged), target);
  changes_.push_back({target, kept});
  if (Path{file.name}.has_parent_path()) sync_folder(target.parent_path());
}

SHARDLIB_BODY void StagingFolder::remove_file(std::string const& name) {
  Path const kept = old_file(path_, name);
  make_folders(kept.parent_path());
  if (std::rename((parent_ / name).c_str(), kept.c_str()) != 0) fail_to("remove", parent_ / name);
  changes_.push_back({parent_ / name, kept});
}

SHARDLIB_BODY bool StagingFolder::roll_back() const {
  // To undo the earlier changes and not a later one could mix old files with new.
  return std::all_of(changes_.rbegin(), changes_.rend(), [](Change const& change) {
    return (change.kept.empty() ? ::unlink(change.path.c_str())
                                : std::rename(change.kept.c_str(), change.path.c_str())) == 0;
  });
}

}  // namespace shardlib::detail
