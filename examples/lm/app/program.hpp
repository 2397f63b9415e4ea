#pragma once

#include <shardlib/checkpoint/model_files.hpp>

#include <functional>

#include "lm/app/options.hpp"

namespace lm {

/// All that the ranks share. It is read and checked once, before any of them starts.
struct Job {
  Options options;
  Architecture const& model;
  Dataset dataset;
  /// What the export holds beside the weights.
  sl::ModelFiles model_files;
  /// Checksums that tell this job's data, and its first weights, from others.
  std::string data_checksum;
  std::string weights_checksum;
};

/// A trainer's `main`: it prepares the job, calls `start_ranks`, and reports any failure.
int run_program(int argc, char const* const* argv, Hardware hardware, Architecture& model,
                std::function<void(Job const&)> const& start_ranks);

}  // namespace lm
