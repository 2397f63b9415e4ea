#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/storage/file.hpp>
#include <shardlib/storage/file_lock.hpp>

#include <optional>
#include <span>

// Note [Publishing]
// Nothing is written under the name that readers use. What will become NAME is written in a hidden
// sibling, .NAME.saving-RANDOM, is flushed, and is then renamed. Last, the folder that holds the
// name is flushed. After a crash a reader therefore finds the old content or the new.
//
// A folder takes long to write, so its writer holds .NAME.lock, and may clear what killed writers
// left. An old folder trades places with the new in one step. Where a file system cannot do that,
// the old one first moves to .NAME.replaced, where readers find it until the new one is there.
// Nothing is deleted under a name that a reader would try, or that ever meant the new folder,
// because another host's cache may still lead there.

namespace shardlib::detail {

inline constexpr std::string_view saving_mark = ".saving-";
inline constexpr std::string_view replaced_suffix = ".replaced";
inline constexpr std::string_view lock_suffix = ".lock";

/// Makes `path` absolute, follows its links and drops a last slash, so it has a parent and a name.
Path resolved(Path const& path);

/// The sibling of `path` whose name is a dot, the name of `path`, and `suffix`.
Path hidden_beside(Path const& path, std::string_view suffix);

/// Replaces or creates one file, durably and in one step. A link is followed, and an old file's
/// permissions are kept. A pipe or a device is written to. Of several writers, the last wins.
/// @throws FileError, which leaves the old content or the new.
void publish_file(Path const& path, std::string_view content);

/// Returns `path`, or else where its old folder waits if a writer was killed between two renames.
Path readable_path(Path const& path);

/// Deletes a published folder, so that a reader finds all of it or none.
void unpublish(Path const& path);

/// Undoes what killed writers left in a folder, for the names that `concerns` accepts.
void clear_leftovers(Path const& folder, Callback<bool(std::string_view)> concerns);

/// The NAME that a hidden entry of Note [Publishing] is for, or nothing for any other entry.
std::optional<std::string> owner_of_leftover(std::string_view name);

/// Where new content is written. It is published either as a whole folder, or as some files of a
/// folder whose other files stay. See Note [Publishing].
class StagingFolder {
 public:
  /// Changes that `publish_files` makes in this order, and that are durable before the next
  /// stage's. Names are relative to the target's parent.
  struct Stage {
    /// What keeps a replaced file for an undoing, where there are no hard links. A large one is set
    /// aside if no reader needs its name meanwhile, and is otherwise lost.
    enum class WithoutLinks : std::uint8_t { copy, set_aside, lose };

    struct Written {
      std::string name;
      /// Its name as a `new_file`, and that of what it replaces as an `old_file`.
      std::string staged = name;
      WithoutLinks without_links = WithoutLinks::copy;
    };

    std::vector<std::string> removed{};
    std::vector<Written> written{};
  };

  /// Makes the target's parent, takes the lock, and clears what killed writers left.
  /// @param if_busy The message of the FileError that is thrown if another job has the lock.
  /// @param before_clearing Sees each staging folder of a killed writer.
  StagingFolder(
      Path target, std::string_view if_busy,
      Callback<void(Path const&)> before_clearing = [](Path const& /*leftover*/) {});
  StagingFolder(StagingFolder const&) = delete;
  StagingFolder& operator=(StagingFolder const&) = delete;

  /// Removes what was replaced. Before publishing, it removes all that this has made.
  ~StagingFolder();

  [[nodiscard]] Path const& path() const { return path_; }

  /// Makes this folder the target. `require_replaceable` may refuse what is there by throwing.
  /// @pre Every file in the folder is durable.
  void publish(Callback<void(Path const&)> require_replaceable);

  /// After `publish`, where the old folder waits to be deleted. It is empty if there was none.
  [[nodiscard]] Path const& replaced() const { return replaced_; }

  /// Where the staging folder at `path` holds a new file until `publish_files`.
  static Path new_file(Path const& path, std::string_view name) { return path / "new" / name; }
  /// Where it holds a file that `publish_files` has replaced or removed.
  static Path old_file(Path const& path, std::string_view name) { return path / "old" / name; }

  /// Gives a new file a second name. Where there are no hard links, that is a durable copy.
  void duplicate(std::string_view name, std::string_view second_name) const;

  /// Makes all of the changes or, on an error, none. A link is replaced, and its target stays. If
  /// a change cannot be undone, all is left as by a writer that was killed there.
  /// @pre The new files are durable.
  void publish_files(std::span<Stage const> stages);

 private:
  /// A file that `publish_files` has touched, and where the one before it is kept, if there was
  /// one.
  struct Change {
    Path path;
    Path kept;
  };

  /// The public constructor delegates to this, so that the destructor tidies up if it throws.
  explicit StagingFolder(Path target);

  void sync_made_folders() const;
  [[nodiscard]] bool exchange() const;
  void replace_in_two_steps() const;

  /// Keeps the old file under a second name, so the first never goes missing.
  void replace_file(Stage::Written const& file);
  void remove_file(std::string const& name);
  [[nodiscard]] bool roll_back() const;

  Path target_;
  Path parent_;
  Path path_;
  Path replaced_;
  /// The folders that were made for the target, outermost first.
  std::vector<Path> made_;
  std::vector<Change> changes_;
  std::unique_ptr<FileLock> lock_;
  /// The folder has become the target, or holds what the next writer needs to tidy up.
  bool stays_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/storage/staging_folder.ipp>
#endif
