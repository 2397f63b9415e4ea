#pragma once

#include <chrono>
#include <filesystem>
#include <optional>

#include "gpt/data/dataset.hpp"
#include "gpt/train/learner.hpp"

namespace gpt {

enum class Hardware : std::uint8_t { cpu, gpu };

struct CheckpointOptions {
  /// Empty for none.
  std::filesystem::path folder{};
  /// Zero saves only after the last step.
  Index save_every = 0;
  int keep_last = 0;
  bool resumes = false;
  bool in_background = false;
};

/// The command line, checked and with every default filled in.
struct Options {
  int ranks = 1;
  bool ranks_are_processes = false;
  bool shares_gpu = false;
  std::chrono::seconds timeout{600};

  LearnerOptions learner{};
  DataOptions data{};
  CheckpointOptions checkpoints{};
  Index global_batch = 16;
  Index steps = 100;

  /// The most held-out samples to evaluate.
  Index evaluation_samples = 0;
  /// The length of the sample that ends a run.
  Index sample_tokens = 0;
  std::filesystem::path export_folder{};
  std::filesystem::path log{};
};

/// Returns nothing if it has printed the help.
/// @throws sl::Error for a bad flag, or a bad config.json under --init.
std::optional<Options> parse_options(int argc, char const* const* argv, Hardware hardware);

}  // namespace gpt
