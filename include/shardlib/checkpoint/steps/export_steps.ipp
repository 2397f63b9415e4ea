#pragma once

#include <shardlib/checkpoint/disk/model_folder.hpp>
#include <shardlib/checkpoint/disk/same_model.hpp>
#include <shardlib/checkpoint/format/held_codes.hpp>
#include <shardlib/checkpoint/format/scaling_config.hpp>
#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/checkpoint/steps/export_steps.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
#include <shardlib/tensor/cast.hpp>

#include <string>

namespace shardlib::detail {

/// The staging folder's name is random, so finding it proves that the folder is rank 0's, however
/// this rank spells or mounts it.
inline void require_shared(Path const& staged, Path const& folder, Path const& first_ranks_folder) {
  revalidate(staged);
  if (is_present(staged)) return;
  throw FileError(quote_path(folder), " does not show the files that rank 0 made in ",
                  quote_path(first_ranks_folder),
                  ". Give every rank the same folder, on a file system that they share.");
}

SHARDLIB_BODY void run_export(HostChannel const& host, Path const& path, ExportSteps const& steps) {
  run_to_the_end(host, [&] {
    std::unique_ptr<ExportFolder> folder;  // only rank 0 has one
    std::string staging_name;
    host.together("the start of an export", [&] {
      if (host.rank() != 0) return;
      folder = std::make_unique<ExportFolder>(path);
      staging_name = folder->staging_name();
      steps.prepare(*folder);
    });
    staging_name = host.broadcast("the staging folder", staging_name, 0);
    Path const first_ranks_path = host.broadcast("the export's folder", path, 0);
    Path const staged = ExportFolder::new_files_in(path, staging_name);
    host.together("the export's folder", [&] { require_shared(staged, path, first_ranks_path); });
    steps.write(staged);
    host.together("the end of an export", [&] {
      if (host.rank() == 0) steps.finish(*folder);
    });
  });
}

SHARDLIB_BODY std::string with_scaling_of(std::string const& config, WeightPlan const& weights) {
  std::vector<HeaderEntry> const tensors = weights.headers();
  if (weights.tile) return with_scaling(config, tensors, *weights.tile);
  return find_quantized(tensors) != nullptr ? config : without_scaling(config);
}

SHARDLIB_BODY void require_same_model(Path const& folder, WeightPlan const& weights,
                                      ExportFiles const& beside) {
  if (auto const sign = find_other_model(folder, weights, beside.files, beside.is_complete)) {
    throw FileError(quote_path(folder), ' ', *sign,
                    ". Use another folder, or ask to replace what is there: --overwrite, or "
                    "`replaces_other_model`.");
  }
}

/// The dtype of the largest tensor that is not block-scaled.
inline std::optional<DType> main_dtype(WeightPlan const& weights) {
  HeaderEntry const* largest = nullptr;
  for (WeightPlan::File const& file : weights.files) {
    for (WeightEntry const& entry : file.entries) {
      if (entry.form == WeightEntry::Form::values &&
          (largest == nullptr || entry.header.bytes.size() > largest->bytes.size()))
        largest = &entry.header;
    }
  }
  return largest == nullptr ? std::nullopt : largest->dtype;
}

inline std::string config_in(Path const& folder) {
  std::error_code ignored;
  if (!is_regular_file(folder / config_name, ignored)) return "{}";
  File const file = File::open(folder / config_name);
  return file.read_text(0, file.size());
}

SHARDLIB_BODY std::string config_that_stays(Path const& folder, WeightPlan const& weights,
                                            ExportFiles const& beside) {
  bool const stays =
      is_present(folder) && !find_other_model(folder, weights, beside.files, beside.is_complete);
  return stays ? config_in(folder) : "{}";
}

/// The config.json of weights that bring none, if it must be written. The folder's own may be
/// untrue of them, and nothing else records a tile.
inline SideFiles corrected_config(Path const& folder, WeightPlan const& weights, bool keeps_own) {
  SideFiles old{{config_name, keeps_own ? config_in(folder) : "{}"}};
  SideFiles config{{config_name, with_scaling_of(old[config_name], weights)}};
  if (auto const dtype = main_dtype(weights); dtype && is_floating(*dtype))
    state_dtype_in_config(config, *dtype);
  return config == old ? SideFiles{} : config;
}

SHARDLIB_BODY void prepare_export(ExportFolder& folder, WeightPlan const& weights,
                                  ExportFiles const& beside) {
  folder.expect_weights(weights.index, weights.total_bytes);
  if (!beside.replaces_other_model) require_same_model(folder.path(), weights, beside);
  bool const retires = beside.replaces_other_model &&
                       find_other_model(folder.path(), weights, beside.files, beside.is_complete);
  if (retires) {
    for (std::string& name : list_model_files(folder.path()))
      folder.retire_side_file(std::move(name));
    for (std::string& name : list_folder(folder.path())) {
      if (is_other_weights(name) && is_regular_file(folder.path() / name))
        folder.retire_weights(std::move(name));
    }
  }
  for (auto const& [name, content] : beside.files) folder.add_side_file(name, content);
  if (beside.files.contains(config_name)) return;
  for (auto const& [name, content] : corrected_config(folder.path(), weights, !retires))
    folder.add_side_file(name, content);
}

}  // namespace shardlib::detail
