#pragma once

#include <shardlib/storage/file.hpp>
#include <shardlib/train/checkpoints.hpp>

namespace shardlib {

SHARDLIB_BODY Checkpoints::Checkpoints(AnyGroup const& group, std::filesystem::path const& folder,
                                       CheckpointOptions const& options)
    : options_{agreed(group, options)},
      folder_{group,
              folder,
              {.last = options.keep_last,
               .best_by = options.keep_best ? detail::validation_loss_name : ""}} {}

SHARDLIB_BODY std::optional<Index> Checkpoints::resume(Training& training) {
  std::optional<Index> const newest = folder_.newest();
  if (newest) training.load(folder_.path_of(*newest), options_.view);
  return newest;
}

SHARDLIB_BODY Index Checkpoints::next_pause(Index step) const {
  if (is_writing_ || unproven_) return step + 1;
  return options_.every == 0 ? Training::endless : step - step % options_.every + options_.every;
}

SHARDLIB_BODY void Checkpoints::train_begin(Training& training) {
  saved_ = training.step();
  bool const is_ending = training.group()
                             .host()
                             .all_gather("whether to stop", training.is_stop_requested() ? 1 : 0)
                             .front() != 0;
  if (!is_ending && training.last_step().value_or(Training::endless) > saved_) {
    folder_.hold();
    check_savable(training.group(), training.state(options_.view));
  }
  std::optional<Index> const newest = folder_.newest();
  if (newest.value_or(0) <= saved_) return;
  throw UsageError(detail::quote_path(folder_.path_of(newest.value_or(0))),
                   " is from an earlier run, and is past step ", saved_,
                   ". Call `resume` to go on from it, move it away, or use another folder.");
}

SHARDLIB_BODY void Checkpoints::step_end(Training& training) {
  double const loss = training.validation_loss().value_or(lowest_loss_);
  bool const is_best = options_.keep_best && is_finite(loss) && loss < lowest_loss_;
  if (is_best) lowest_loss_ = loss;
  if (is_best || (options_.every > 0 && training.step() % options_.every == 0))
    return save(training);
  // A failed background save ends the run now.
  is_writing_ = !folder_.is_done();
  if (!is_writing_) confirm(training);
}

SHARDLIB_BODY void Checkpoints::train_end(Training& training) {
  if ((options_.at_end || training.was_stopped()) && training.step() != saved_) save(training);
  folder_.wait();
  confirm(training);
}

SHARDLIB_BODY void Checkpoints::confirm(Training const& training) {
  if (!unproven_ || training.report().overflows_in_a_row > 0) return;
  folder_.confirm(*unproven_);
  unproven_.reset();
}

SHARDLIB_BODY CheckpointOptions Checkpoints::agreed(AnyGroup const& group,
                                                    CheckpointOptions options) {
  group.host().agree("the options of checkpoints",
                     detail::concat("every ", options.every, "\nat_end ", options.at_end,
                                    "\nkeep_best ", options.keep_best, "\nkeep_last ",
                                    options.keep_last, "\nin_background ", options.in_background));
  if (options.every >= 0) return options;
  throw UsageError("cannot save every ", options.every, " steps. Use 0 for never.");
}

SHARDLIB_BODY void Checkpoints::save(Training& training) {
  saved_ = training.step();
  is_writing_ = options_.in_background;
  State const state = training.state(options_.view);
  if (options_.keep_last == 1) unproven_ = saved_;
  folder_.add(saved_, state, options_.saving,
              {.in_background = options_.in_background, .is_proven = !unproven_});
}

SHARDLIB_BODY State Checkpoints::state() { return value("checkpoints.lowest_loss", lowest_loss_); }

}  // namespace shardlib
