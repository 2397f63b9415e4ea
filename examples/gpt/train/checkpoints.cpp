#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>

#include <iostream>

#include "gpt/train/checkpoints.hpp"

namespace gpt {

Checkpoints::Checkpoints(Job const& job, Learner& learner, sl::AnyGroup const& world)
    : job_{job}, learner_{learner}, world_{world} {
  CheckpointOptions const& options = job.options.checkpoints;
  if (options.folder.empty()) return;
  folder_.emplace(world, options.folder, sl::KeepOptions{.last = options.keep_last});
}

std::optional<Position> Checkpoints::resume() {
  if (!folder_) return std::nullopt;
  CheckpointOptions const& options = job_.options.checkpoints;
  std::optional<Index> const newest = folder_->newest();
  if (newest && !options.resumes) {
    throw sl::UsageError('\'' + folder_->path_of(*newest).string(),
                         "' is from an earlier run. Add ",
                         "--resume to go on from it, or give --checkpoint another folder.");
  }
  // A folder that some rank cannot write in should not be found out at the first save.
  if (newest.value_or(0) < job_.options.steps) sl::check_export_folder(world_, options.folder);
  if (!newest) return std::nullopt;

  std::string const path = folder_->path_of(*newest);
  Record const expected = record_of({});
  Record saved = expected;
  try {
    sl::load(world_, path, state_with(saved));
  } catch (sl::FileError const& error) {
    throw sl::FileError(
        "cannot resume: ", error.message(),
        " Here, use the run's own flags for the model, or move that checkpoint out of the folder.");
  }
  if (saved.heads != expected.heads) {
    throw sl::UsageError('\'' + path, "' has ", saved.heads, " heads, but this model has ",
                         expected.heads, ". Resume with the model's own flags.");
  }
  if (world_.host().rank() != 0) return saved.position;
  std::cout << "resumed from " << sl::printable(path) << '\n';
  if (saved.position.step > job_.options.steps)
    std::cout << "note: that is already past --steps.\n";
  if (saved.data_order != expected.data_order) {
    std::cout << "note: the data comes in another order now. It was "
              << sl::printable(saved.data_order) << ", and is " << expected.data_order << ".\n";
  }
  return saved.position;
}

void Checkpoints::after_step(Position position) {
  CheckpointOptions const& options = job_.options.checkpoints;
  Index const period = options.save_every > 0 ? options.save_every : job_.options.steps;
  if (!folder_) return;
  if (position.step % period != 0) {
    static_cast<void>(folder_->is_done());  // a failed save ends the run now
    return;
  }
  Record record = record_of(position);
  sl::SaveOptions const saving{.files = job_.side_files};
  options.in_background ? folder_->save_in_background(position.step, state_with(record), saving)
                        : folder_->save(position.step, state_with(record), saving);
}

void Checkpoints::finish() {
  if (folder_) folder_->wait();
}

Checkpoints::Record Checkpoints::record_of(Position position) const {
  LearnerOptions const& learner = job_.options.learner;
  return {position, learner.config.heads,
          std::to_string(job_.dataset.training_samples()) + " samples of " +
              std::to_string(learner.positions) + " tokens, " +
              (job_.options.data.shuffles ? "shuffled by seed " + std::to_string(learner.seed)
                                          : "unshuffled")};
}

sl::State Checkpoints::state_with(Record& record) const {
  sl::State const run{sl::value("step", record.position.step),
                      sl::value("samples", record.position.samples),
                      sl::value("heads", record.heads), sl::value("data_order", record.data_order)};
  return sl::ShardedView{learner_.weights(), learner_.optimizer(), sl::prefixed(run_prefix, run)};
}

}  // namespace gpt
