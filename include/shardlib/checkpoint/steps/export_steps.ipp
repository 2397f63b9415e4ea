#pragma once

#include <shardlib/checkpoint/format/model_folder.hpp>
#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/checkpoint/steps/export_steps.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>

#include <string>

namespace shardlib::detail {

/// The staging folder's name is random, so finding it proves that the folder is rank 0's, however
/// this rank spells or mounts it.
inline File open_staged_weights(Path const& folder, std::string_view staging_name,
                                Path const& first_ranks_folder) {
  Path const path = ExportFolder::staged(folder, staging_name, weights_name);
  if (is_present(path)) return File::open_to_write(path);
  throw FileError(quote_path(folder), " does not show the files that rank 0 made in ",
                  quote_path(first_ranks_folder),
                  ". Give every rank the same folder, on a file system that they share.");
}

SHARDLIB_BODY void run_export(HostChannel const& host, Path const& path, ExportSteps const& steps) {
  run_to_the_end(host, [&] {
    ExportFolder folder{path};
    std::string staging_name;
    host.together("the start of an export", [&] {
      if (host.rank() != 0) return;
      staging_name = folder.begin();
      steps.prepare(folder);
    });
    staging_name = host.broadcast("the staging folder", staging_name, 0);
    Path const first_ranks_path = host.broadcast("the export's folder", path, 0);
    host.together("the writing of an export", [&] {
      File const file = open_staged_weights(path, staging_name, first_ranks_path);
      steps.write(file);
      file.sync();
    });
    host.together("the end of an export", [&] {
      if (host.rank() == 0) steps.finish(folder);
    });
  });
}

SHARDLIB_BODY File prepare_export(ExportFolder& folder, SafetensorsLayout const& layout,
                                  SideFiles const& files) {
  auto const put = [&](std::string_view name, std::string const& start, std::uint64_t size) {
    File file = folder.create(name);
    file.resize(size);
    file.write(0, start.data(), start.size());
    file.sync();
    return file;
  };
  for (auto const& [name, content] : files) put(name, content, content.size());
  return put(weights_name, layout.prefix, layout.file_bytes);
}

}  // namespace shardlib::detail
