#pragma once

#include <shardlib/checkpoint/disk/file.hpp>
#include <shardlib/core/callback.hpp>

// Note [Publishing]
// A checkpoint NAME is written in a sibling, .NAME.saving-RANDOM, which its writer keeps locked,
// and appears by one rename. An old one trades places with it in that same step. Where a file
// system cannot do that, the old one first moves to .NAME.replaced, where readers find it until the
// new one is there. Nothing is deleted under a name that a reader would try.

namespace shardlib::detail {

inline constexpr std::string_view saving_mark = ".saving-";
inline constexpr std::string_view replaced_suffix = ".replaced";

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

/// Where a checkpoint is written before it is published. See Note [Publishing].
class StagingFolder {
 public:
  explicit StagingFolder(Path const& target);
  StagingFolder(StagingFolder const&) = delete;
  StagingFolder& operator=(StagingFolder const&) = delete;

  /// Removes an unpublished checkpoint, or the one that was replaced.
  ~StagingFolder();

  [[nodiscard]] Path const& path() const { return path_; }

  /// @pre Every file in the folder is durable.
  void publish();

 private:
  [[nodiscard]] Path aside() const { return hidden_beside(target_, replaced_suffix); }

  [[nodiscard]] bool exchange() const;
  void replace_in_two_steps() const;

  Path target_;
  Path path_;
  Descriptor lock_;
  bool keeps_old_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/staging_folder.ipp>
#endif
