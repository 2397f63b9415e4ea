#pragma once

#include <shardlib/checkpoint/disk/model_folder.hpp>
#include <shardlib/checkpoint/disk/same_model.hpp>
#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/checkpoint/steps/export_steps.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/tensor/cast.hpp>

#include <string>

namespace shardlib::detail {

/// The staging folder's name is random, so finding it proves that the folder is rank 0's, however
/// this rank spells or mounts it.
inline File open_staged_weights(Path const& folder, std::string_view staging_name,
                                Path const& first_ranks_folder) {
  Path const path = StagingFolder::new_file(folder / staging_name, weights_name);
  revalidate(path.parent_path());
  if (is_present(path)) return File::open_to_write(path);
  throw FileError(quote_path(folder), " does not show the files that rank 0 made in ",
                  quote_path(first_ranks_folder),
                  ". Give every rank the same folder, on a file system that they share.");
}

struct Sample {
  Range bytes;
  std::uint64_t hash;
};

inline Sample sample_of(File const& file, Range bytes) {
  return {bytes, hash_text(file.read_text(static_cast<std::uint64_t>(bytes.begin),
                                          static_cast<std::size_t>(bytes.size())))};
}

/// Reads back a sample of each rank's bytes. A mount of an object store uploads whole files, so
/// one host's copy would win, and an export has no checksums that would show it.
inline void require_written(File const& file, std::span<Sample const> samples) {
  for (Sample const& sample : samples) {
    if (sample_of(file, sample.bytes).hash == sample.hash) continue;
    throw FileError(quote_path(file.path()), " lacks what rank ", &sample - samples.data(),
                    " wrote. Export to a file system on which several hosts can write one file, or "
                    "save a checkpoint and merge it.");
  }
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
    Sample own{};
    host.together("the writing of an export", [&] {
      File const file = open_staged_weights(path, staging_name, first_ranks_path);
      Range const bytes = steps.write(file);
      file.sync();
      own = sample_of(File::open(file.path()), bytes);
    });
    std::vector<Sample> const samples = host.all_gather("the writing of an export", own);
    host.together("the end of an export", [&] {
      if (host.rank() != 0) return;
      require_written(File::open(StagingFolder::new_file(path / staging_name, weights_name)),
                      samples);
      steps.finish(*folder);
    });
  });
}

SHARDLIB_BODY void require_same_model(Path const& folder, SafetensorsLayout const& layout,
                                      ExportFiles const& beside) {
  if (auto const sign =
          find_other_model(folder, layout.tensors, beside.files, beside.is_complete)) {
    throw FileError(quote_path(folder), ' ', *sign,
                    ". Use another folder, or ask to replace what is there: --overwrite, or "
                    "`replaces_other_model`.");
  }
}

/// The folder's own config.json, if it is to stay but states another dtype than the weights have.
inline SideFiles corrected_config(Path const& folder, SafetensorsLayout const& layout) {
  auto const largest = std::ranges::max_element(
      layout.tensors, {}, [](HeaderEntry const& tensor) { return tensor.bytes.size(); });
  std::error_code ignored;
  if (largest == layout.tensors.end() || !largest->dtype || !is_floating(*largest->dtype) ||
      !is_regular_file(folder / config_name, ignored))
    return {};
  File const file = File::open(folder / config_name);
  SideFiles const old{{config_name, file.read_text(0, file.size())}};
  SideFiles config = old;
  state_dtype_in_config(config, *largest->dtype);
  return config == old ? SideFiles{} : config;
}

SHARDLIB_BODY File prepare_export(ExportFolder& folder, SafetensorsLayout const& layout,
                                  ExportFiles const& beside) {
  if (!beside.replaces_other_model) require_same_model(folder.path(), layout, beside);
  SideFiles corrected;
  if (beside.replaces_other_model &&
      find_other_model(folder.path(), layout.tensors, beside.files, beside.is_complete)) {
    for (std::string& name : list_model_files(folder.path())) folder.retire(std::move(name));
    for (std::string& name : list_folder(folder.path())) {
      if (is_other_weights(name) && is_regular_file(folder.path() / name))
        folder.retire(std::move(name));
    }
  } else if (!beside.files.contains(config_name)) {
    corrected = corrected_config(folder.path(), layout);
  }
  auto const put = [&](std::string_view name, std::string const& start, std::uint64_t size) {
    File file = folder.create(name);
    file.resize(size);
    file.write(0, start.data(), start.size());
    file.sync();
    return file;
  };
  for (auto const& [name, content] : beside.files) put(name, content, content.size());
  for (auto const& [name, content] : corrected) put(name, content, content.size());
  return put(weights_name, layout.prefix, layout.file_bytes);
}

}  // namespace shardlib::detail
