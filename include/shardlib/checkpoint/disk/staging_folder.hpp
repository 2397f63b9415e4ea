#pragma once

#include <shardlib/checkpoint/disk/file.hpp>
#include <shardlib/checkpoint/disk/file_lock.hpp>
#include <shardlib/core/callback.hpp>

#include <optional>

// Note [Publishing]
// A checkpoint NAME is written in a sibling, .NAME.saving-RANDOM, while its writer holds
// .NAME.lock, and appears by one rename. An old one trades places with it in that same step. Where
// a file system cannot do that, the old one first moves to .NAME.replaced, where readers find it
// until the new one is there. Nothing is deleted under a name that a reader would try, or that ever
// meant the new checkpoint, which another host's cache may still lead to.

namespace shardlib::detail {

inline constexpr std::string_view saving_mark = ".saving-";
inline constexpr std::string_view replaced_suffix = ".replaced";
inline constexpr std::string_view lock_suffix = ".lock";

/// Absolute, with links followed and no slash at the end, so that it has a parent and a name.
Path resolved(Path const& path);
Path hidden_beside(Path const& path, std::string_view suffix);

/// `path`, or where its checkpoint waits if a save was killed between two renames.
Path readable_path(Path const& path);

void remove_checkpoint(Path const& path);

/// Throws unless the folder holds nothing that deleting it would lose but a checkpoint.
void require_only_checkpoint(Path const& path);

/// Undoes what killed saves left in a folder, for the checkpoints whose names `concerns` accepts.
void clear_leftovers(Path const& folder, Callback<bool(std::string_view)> concerns);

/// The checkpoint that a hidden entry of a folder is for, if it is one of a save's.
std::optional<std::string> owner_of_leftover(std::string_view name);

/// Where a checkpoint is written before it is published. See Note [Publishing].
class StagingFolder {
 public:
  /// @throws FileError if another job is saving there, or something else is there.
  explicit StagingFolder(Path const& target);
  StagingFolder(StagingFolder const&) = delete;
  StagingFolder& operator=(StagingFolder const&) = delete;

  /// Removes an unpublished checkpoint, or the one that was replaced.
  ~StagingFolder();

  [[nodiscard]] Path const& path() const { return path_; }

  /// @pre Every file in the folder is durable.
  void publish();

  /// After `publish`: where the checkpoint that was replaced waits to be deleted, or else empty.
  [[nodiscard]] Path const& replaced() const { return replaced_; }

 private:
  [[nodiscard]] Path aside() const { return hidden_beside(target_, replaced_suffix); }

  [[nodiscard]] bool exchange() const;
  void replace_in_two_steps() const;

  Path target_;
  Path path_;
  Path replaced_;
  std::unique_ptr<FileLock> lock_;
  bool is_published_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/staging_folder.ipp>
#endif
