#pragma once

#include <shardlib/checkpoint/disk/checkpoint_folder.hpp>
#include <shardlib/checkpoint/disk/export_folder.hpp>
#include <shardlib/checkpoint/disk/model_folder.hpp>

#include <algorithm>
#include <filesystem>

namespace shardlib::detail {

/// What the index of the second names is staged as. No side file is hidden.
inline constexpr std::string_view interim_index_name = ".interim-index";

SHARDLIB_BODY ExportFolder::ExportFolder(Path const& folder)
    : folder_{checked(folder)},
      staging_{folder / "shardlib-export",
               concat("another export is writing to ", quote_path(folder),
                      ". Wait for it, or use another folder."),
               [this](Path const& leftover) { clear_after_killed_export(leftover); }} {}

SHARDLIB_BODY Path ExportFolder::checked(Path const& folder) {
  if (folder.empty()) throw UsageError("the folder's path is empty. Use \".\" for this one.");
  revalidate(folder);
  if (is_checkpoint(folder))
    throw FileError(quote_path(folder), " is a checkpoint. Export to a folder of its own.");
  // Readers prefer safetensors, which would hide it.
  if (std::error_code ignored; is_regular_file(folder / distributed_metadata_name, ignored)) {
    throw FileError(quote_path(folder), " is a checkpoint of torch.distributed.checkpoint, since ",
                    "it has a ", distributed_metadata_name, ". Export to a folder of its own.");
  }
  require_no_folder(folder / index_name);
  return folder;
}

SHARDLIB_BODY void ExportFolder::require_no_folder(Path const& path) {
  std::error_code ignored;
  if (!is_directory(symlink_status(path, ignored))) return;
  throw FileError(quote_path(path), " is a folder, where an export needs a file. Move it away.");
}

SHARDLIB_BODY void ExportFolder::expect_weights(WeightIndex index, std::uint64_t total_bytes) {
  require_no_folder(folder_ / weights_name);
  for (auto const& file : index) require_no_folder(folder_ / file.first);
  index_ = std::move(index);
  total_bytes_ = total_bytes;
  make_folders(new_files_in(folder_, staging_name()));
}

SHARDLIB_BODY void ExportFolder::add_side_file(std::string const& name, std::string_view content) {
  require_no_folder(folder_ / name);
  side_files_.push_back(name);
  write_staged(name, content);
}

SHARDLIB_BODY void ExportFolder::write_staged(std::string_view name,
                                              std::string_view content) const {
  Path const path = StagingFolder::new_file(staging_.path(), name);
  make_folders(path.parent_path());
  write_small_file(path, content);
}

SHARDLIB_BODY void ExportFolder::commit() {
  revalidate(new_files_in(folder_, staging_name()));
  retired_weights_.merge(removable_files_of(folder_ / index_name));
  // The weights come last, so whoever finds the new ones finds their side files.
  std::vector<Stage> stages{{unless_written(retired_side_files_)}};
  for (std::string const& name : side_files_) stages.back().written.push_back({name});
  bool const has_index = index_.size() > 1;
  if (has_index) {
    auto const is_taken = [&](auto const& file) { return is_present(folder_ / file.first); };
    if (std::ranges::any_of(index_, is_taken))
      stage_index(under_second_names(), interim_index_name, stages);
    stage_index(index_, index_name, stages);
  } else {
    stages.back().written.push_back(
        {.name = std::string{weights_name}, .without_links = Stage::WithoutLinks::lose});
  }
  // We prefer an index to model.safetensors, and transformers does the reverse.
  std::string const rival{has_index ? weights_name : index_name};
  if (is_present(folder_ / rival)) stages.push_back({{rival}});
  if (auto stale = unless_written(retired_weights_); !stale.empty())
    stages.push_back({std::move(stale)});

  // One time of writing is how a later export tells these files from those that the user adds.
  auto const now = std::filesystem::file_time_type::clock::now();
  std::error_code ignored;
  for (Stage const& stage : stages) {
    for (Stage::Written const& file : stage.written)
      last_write_time(StagingFolder::new_file(staging_.path(), file.staged), now, ignored);
  }
  staging_.publish_files(stages);
}

SHARDLIB_BODY void ExportFolder::stage_index(WeightIndex const& index, std::string_view staged,
                                             std::vector<Stage>& stages) {
  write_staged(staged, index_json(index, total_bytes_));
  stages.emplace_back();
  for (auto const& file : index)
    stages.back().written.push_back(
        {.name = file.first, .without_links = Stage::WithoutLinks::set_aside});
  stages.push_back({{}, {{std::string{index_name}, std::string{staged}}}});
}

SHARDLIB_BODY WeightIndex ExportFolder::under_second_names() {
  // A killed export may have left its second names in use, so these are random.
  std::string const staging = staging_name();
  std::string const mark = staging.substr(staging.rfind('.'));
  WeightIndex second;
  for (auto const& [name, tensors] : index_) {
    std::string const other = concat(Path{name}.stem().native(), mark, safetensors_suffix);
    staging_.duplicate(name, other);
    retired_weights_.insert(other);
    second[other] = tensors;
  }
  return second;
}

SHARDLIB_BODY std::vector<std::string> ExportFolder::unless_written(
    std::set<std::string> names) const {
  for (std::string const& name : side_files_) names.erase(name);
  for (auto const& file : index_) names.erase(file.first);
  return {names.begin(), names.end()};
}

SHARDLIB_BODY std::set<std::string> ExportFolder::removable_files_of(Path const& index) const {
  namespace fs = std::filesystem;
  auto const is_removable = [&](Path const& file) {
    if (!file.native().ends_with(safetensors_suffix) || file == weights_name) return false;
    for (Path parent = file.parent_path(); !parent.empty(); parent = parent.parent_path()) {
      if (fs::is_symlink(folder_ / parent)) return false;
    }
    return is_present(folder_ / file) && !is_directory(symlink_status(folder_ / file));
  };
  std::set<std::string> files;
  if (!is_present(index)) return files;
  ignoring_errors([&] {
    // A relative link was made for the model's folder, which it may have left.
    for (auto const& entry :
         read_index(fs::is_symlink(index) ? folder_ / fs::read_symlink(index) : index)) {
      Path const file = Path{entry.first}.lexically_normal();
      if (is_removable(file)) files.insert(file);
    }
  });
  return files;
}

SHARDLIB_BODY void ExportFolder::clear_after_killed_export(Path const& staging) const {
  std::set<std::string> unused;
  for (std::string_view const name : {index_name, interim_index_name}) {
    unused.merge(removable_files_of(StagingFolder::old_file(staging, name)));
    for (std::string const& file : removable_files_of(StagingFolder::new_file(staging, name))) {
      if (!is_present(StagingFolder::new_file(staging, file))) unused.insert(file);
    }
  }
  // If the folder's index cannot be read, any of them may be in use.
  ignoring_errors([&] {
    if (is_present(folder_ / index_name)) {
      for (auto const& entry : read_index(folder_ / index_name))
        unused.erase(Path{entry.first}.lexically_normal());
    }
    for (std::string const& file : unused) ::unlink((folder_ / file).c_str());
  });
}

}  // namespace shardlib::detail
