#pragma once

#include <shardlib/checkpoint/export_folder.hpp>
#include <shardlib/checkpoint/export_plan.hpp>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// The collective steps of an export. Rank 0 looks after the folder, and every rank writes its own
// bytes of one file.

namespace shardlib::detail {

inline void require_side_file_name(std::string const& name) {
  bool const is_plain = stays_inside(name) && name != "." && name.find('/') == std::string::npos;
  bool const is_taken =
      name == weights_name || name == index_name || name.starts_with(ExportFolder::staging_prefix);
  if (is_plain && !is_taken) return;
  throw UsageError("an export cannot have a side file called ", quote(name),
                   ". Use a name with no '/' that the weights and their index do not have.");
}

/// Collective.
inline ExportPlan agreed_export_plan(HostChannel const& host, std::span<Shard const> shards,
                                     ExportOptions const& options) {
  constexpr std::string_view what = "the tensors and files to export";
  ExportPlan plan;
  std::string description;
  host.together(what, [&] {
    plan = ExportPlan{shards, options};
    description = plan.description();
    for (auto const& [name, content] : options.files) {
      require_side_file_name(name);
      description += concat("the file ", quote(name), " with hash ", hash_text(content), '\n');
    }
  });
  host.agree(what, description);
  plan.require_covered(host);
  return plan;
}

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

struct ExportSteps {
  /// On rank 0. Creates the weights' file and any others.
  std::function<void(ExportFolder&)> prepare;
  /// On every rank, with the weights' file.
  std::function<void(File const&)> write;
  /// On rank 0, once every rank's bytes are durable.
  std::function<void(ExportFolder&)> finish;
};

inline void run_steps(HostChannel const& host, Path const& path, ExportSteps const& steps) {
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
}

/// Collective. No rank returns or throws before rank 0 has tidied up: it might end the job.
inline void run_export(HostChannel const& host, Path const& path, ExportSteps const& steps) {
  auto const meet = [&] { host.together("the tidying after an export", [] {}); };
  try {
    run_steps(host, path, steps);
  } catch (...) {
    ignoring_errors(meet);
    throw;
  }
  meet();
}

/// Writes all but the tensors' values.
inline void prepare_export(ExportFolder& folder, SafetensorsLayout const& layout,
                           ExportOptions const& options) {
  auto const put = [&](std::string_view name, std::string const& start, std::uint64_t size) {
    File const file = folder.create(name);
    file.resize(size);
    file.write(0, start.data(), start.size(), options.staging_bytes);
    file.sync();
  };
  put(weights_name, layout.prefix, layout.file_bytes);
  for (auto const& [name, content] : options.files) put(name, content, content.size());
}

/// Collective. An export of one byte that is never committed.
inline void rehearse_export(HostChannel const& host, Path const& path) {
  run_export(host, path,
             {.prepare = [](ExportFolder& folder) { folder.create(weights_name).sync(); },
              .write = [](File const& file) { file.write(0, " ", 1); },
              .finish = [](ExportFolder& /*folder*/) {}});
}

}  // namespace shardlib::detail
