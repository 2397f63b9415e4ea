#pragma once

#include <functional>

#include "gpt/app/options.hpp"

namespace gpt {

/// All that the ranks share. It is read and checked once, before any of them starts.
struct Job {
  Options options;
  Dataset dataset;
  /// What the export holds beside the weights.
  SideFiles side_files;
};

/// A trainer's `main`: it prepares the job, calls `start_ranks`, and reports any failure.
int run_program(int argc, char const* const* argv, Hardware hardware,
                std::function<void(Job const&)> const& start_ranks);

}  // namespace gpt
