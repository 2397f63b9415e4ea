#pragma once

#include <shardlib/checkpoint/run_folder.hpp>

#include <optional>
#include <string>

#include "gpt/app/program.hpp"
#include "gpt/train/learner.hpp"

namespace gpt {

/// How far a run has come. The data and the dropout follow from this and the seed.
struct Position {
  Index step = 0;
  Index samples = 0;
};

/// Saves and resumes a run as its flags ask. All calls are collective.
class Checkpoints {
 public:
  Checkpoints(Job const& job, Learner& learner, sl::AnyGroup const& world);

  /// Loads the newest checkpoint, if the run resumes and there is one.
  std::optional<Position> resume();

  /// Saves if it is time to.
  void after_step(Position position);

  /// Returns when the last checkpoint is durable.
  void finish();

 private:
  /// What a checkpoint holds beside the tensors.
  struct Record {
    Position position;
    /// The one size that no tensor's shape shows.
    int heads;
    std::string data_order;
  };

  [[nodiscard]] Record record_of(Position position) const;
  [[nodiscard]] sl::State state_with(Record& record) const;

  Job const& job_;
  Learner& learner_;
  sl::AnyGroup world_;
  std::optional<sl::RunFolder> folder_;
};

}  // namespace gpt
