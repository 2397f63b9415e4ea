#pragma once

#include <shardlib/checkpoint/disk/export_folder.hpp>
#include <shardlib/checkpoint/format/weight_plan.hpp>
#include <shardlib/checkpoint/options.hpp>
#include <shardlib/comm/host_channel.hpp>

#include <functional>

// The collective steps of an export. Rank 0 looks after the folder, and each weight file has one
// writer.

namespace shardlib::detail {

struct ExportSteps {
  /// Runs on rank 0.
  std::function<void(ExportFolder&)> prepare;
  /// Runs on every rank, with the folder to create weight files in. It is collective.
  std::function<void(Path const&)> write;
  /// Runs on rank 0, once every file is durable.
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

/// A config.json that says how an export's weights are scaled, or that they are not.
std::string with_scaling_of(std::string const& config, WeightPlan const& weights);

/// The folder's config.json if it is this model's, and otherwise "{}".
std::string config_that_stays(Path const& folder, WeightPlan const& weights,
                              ExportFiles const& beside);

/// Throws unless the folder holds no model, or an earlier export of this one.
void require_same_model(Path const& folder, WeightPlan const& weights, ExportFiles const& beside);

/// Writes the side files, and makes room for the weights.
void prepare_export(ExportFolder& folder, WeightPlan const& weights, ExportFiles const& beside);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/export_steps.ipp>
#endif
