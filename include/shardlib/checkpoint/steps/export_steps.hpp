#pragma once

#include <shardlib/checkpoint/disk/export_folder.hpp>
#include <shardlib/checkpoint/format/safetensors_writer.hpp>
#include <shardlib/checkpoint/options.hpp>
#include <shardlib/comm/host_channel.hpp>

#include <functional>

// The collective steps of an export. Rank 0 looks after the folder, and every rank writes its own
// bytes of one file.

namespace shardlib::detail {

struct ExportSteps {
  /// Runs on rank 0, and creates the weights' file and any others.
  std::function<void(ExportFolder&)> prepare;
  /// Runs on every rank, with the weights' file. It returns the range of some bytes that this rank
  /// has written, which rank 0 then reads back.
  std::function<Range(File const&)> write;
  /// Runs on rank 0, once every rank's bytes are durable.
  std::function<void(ExportFolder&)> finish;
};

/// Collective. Takes the steps in order. An error on any rank is thrown on all.
void run_export(HostChannel const& host, Path const& path, ExportSteps const& steps);

/// What goes beside the weights, and what may be replaced.
struct ExportFiles {
  SideFiles files;
  /// The files are all that the model has, so the folder's own are not meant to join them.
  bool is_complete = false;
  bool replaces_other_model = false;
};

/// Throws unless the folder holds no model, or an earlier export of this one.
void require_same_model(Path const& folder, SafetensorsLayout const& layout,
                        ExportFiles const& beside);

/// Writes all but the tensors' values, and returns the weights' file.
File prepare_export(ExportFolder& folder, SafetensorsLayout const& layout,
                    ExportFiles const& beside);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/export_steps.ipp>
#endif
