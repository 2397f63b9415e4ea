#pragma once

#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/train/checkpoints.hpp>

#include <chrono>
#include <filesystem>
#include <optional>

#include "lm/data/dataset.hpp"
#include "lm/model/architecture.hpp"
#include "lm/model/folder.hpp"
#include "lm/train/learner.hpp"

namespace lm {

enum class Hardware : std::uint8_t { cpu, gpu };

/// The command line, checked and with every default filled in.
struct Options {
  /// How many ranks to start. If it is unset, they are a launcher's.
  std::optional<int> ranks{};
  bool forces_mpi = false;
  bool ranks_are_processes = false;
  bool shares_gpu = false;
  bool has_blocking_nccl = false;
  std::chrono::seconds timeout{600};

  LearnerOptions learner{};
  /// As --grains gave them.
  std::optional<int> grains{};
  DataOptions data{};
  float dropout = 0;
  sl::TrainerOptions trainer{.global_batch = 16,
                             .loss_scaler = {.initial_scale = 1024},
                             .clip = {1},
                             .lr = 1e-3,
                             .weight_decay = 0.1};
  /// If it is empty, nothing is saved.
  std::filesystem::path checkpoint_folder{};
  sl::CheckpointOptions checkpoints{.every = 0, .keep_last = 0};
  bool resumes = false;
  bool allows_new_data = false;
  /// The flags that decide the result, a line for each.
  std::string settings{};
  Index steps = 100;

  /// Steps between held-out losses. Zero is never.
  Index evaluate_every = 0;
  Index patience = 0;
  /// The most held-out samples to evaluate.
  Index evaluation_samples = 0;
  /// The length of the sample that ends a run.
  Index sample_tokens = 0;
  std::filesystem::path export_folder{};
  bool overwrites = false;
  std::uint64_t max_file_bytes = sl::default_max_file_bytes;
  std::filesystem::path log{};
  std::filesystem::path trace{};

  [[nodiscard]] RunFacts facts() const {
    return {learner.sharding.options.master_dtype, static_cast<int>(learner.positions),
            learner.init.empty() ? std::optional<double>{dropout} : std::nullopt};
  }
};

/// @throws sl::UsageError unless the model, the mesh, the grains and the sharding suit each other.
void require_layout(Options const& options, Architecture const& model);

/// It also settles the model. It returns nothing if it has printed the help.
/// @throws sl::Error for a bad flag, or a bad config.json under --init.
std::optional<Options> parse_options(int argc, char const* const* argv, Hardware hardware,
                                     Architecture& model);

}  // namespace lm
