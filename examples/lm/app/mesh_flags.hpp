#pragma once

#include <algorithm>
#include <cctype>
#include <string>
#include <vector>

#include "common/flags.hpp"
#include "lm/app/options.hpp"

namespace lm {

/// The flags that lay a model out on a mesh, for a family whose engine can be split.
class MeshFlags {
 public:
  /// `flags` refers to this object and to `learner` from now on.
  void declare(examples::Flags& flags, LearnerOptions& learner) {
    flags.begin_group("Mesh");
    flags.number("--tensor", learner.tensor_ranks, 1, most,
                 "How many ranks split each layer, and work on a micro-batch together");
    flags.flag("--sequence-parallel", "Have those split the tokens too, between the layers");
    flags.number("--pipeline", learner.pipeline_ranks, 1, most,
                 "How many ranks share out the layers, and pass each micro-batch along");
    flags.choice("--pipeline-schedule", schedule_, schedules_, "The order of their passes")
        ->transform([this](std::string const& text) { return usual_spelling(text); });
    flags.number("--pipeline-chunks", learner.pipeline_chunks, 1, most,
                 "Stages on each of them, under the interleaved schedule");
    flags.number("--expert", learner.expert_ranks, 1, most,
                 "How many of the data ranks share out a Mixtral's experts");
    flags
        .number("--expert-capacity", learner.expert_capacity, 1.0, 1e6,
                "Give their buffers room for this many times even routing; by default for any")
        ->default_str("");
    flags
        .number("--grains", learner.grains, 0, most,
                "Cut the layers into this many, for the same bits on any mesh; by default none, "
                "or a resumed run's")
        ->default_str("");
  }

  /// Once `flags` has been read, and the sharding settled.
  void settle(examples::Flags const& flags, Options& options) const {
    LearnerOptions& learner = options.learner;
    learner.sequence_parallel = flags.given("--sequence-parallel");
    learner.schedule =
        static_cast<Schedule>(std::ranges::find(schedules_, schedule_) - schedules_.begin());
    if (flags.given("--pipeline-chunks") && learner.pipeline_chunks > 1 &&
        learner.schedule != Schedule::interleaved) {
      throw sl::UsageError("the schedule ", schedule_, " gives each rank one stage. Leave out ",
                           "--pipeline-chunks, or use --pipeline-schedule interleaved.");
    }
    if (flags.given("--grains")) options.grains = learner.grains;
    // A stage runs many micro-batches in a step, and would otherwise gather its units for each.
    bool const has_chosen = flags.given("--strategy") || flags.given("--limit-all-gathers") ||
                            flags.given("--host-copy");
    if (learner.pipeline_ranks > 1 && !has_chosen)
      learner.sharding.options.strategy = sl::Strategy::shard_grad_op;
    options.settings +=
        flags.settings({"--tensor", "--sequence-parallel", "--pipeline", "--pipeline-schedule",
                        "--pipeline-chunks", "--expert", "--expert-capacity"});
  }

 private:
  static constexpr int most = 1024;

  /// PyTorch writes "GPipe", "1F1B" and "Interleaved1F1B".
  [[nodiscard]] std::string usual_spelling(std::string const& text) const {
    std::string plain;
    for (unsigned char const letter : text) {
      if (letter != '-' && letter != '_' && letter != ' ')
        plain += static_cast<char>(std::tolower(letter));
    }
    if (plain == "interleaved1f1b" || plain == "1f1binterleaved") return "interleaved";
    return std::ranges::count(schedules_, plain) > 0 ? plain : text;
  }

  std::vector<std::string> schedules_{schedule_names.begin(), schedule_names.end()};
  std::string schedule_ = "1f1b";
};

}  // namespace lm
