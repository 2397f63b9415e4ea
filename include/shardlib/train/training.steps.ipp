#pragma once

#include <shardlib/train/training.hpp>

#include <exception>

// When a step ends, and when the host hears of it. See Note [Pauses].

namespace shardlib {

SHARDLIB_BODY StepReport const& Training::report() const {
  read_report();
  return report_;
}

SHARDLIB_BODY std::vector<double> const& Training::losses() const {
  read_report();
  return losses_;
}

SHARDLIB_BODY void Training::set_validation_loss(double loss) {
  require_on_time("set a validation loss");
  validation_ = saved_validation_ = loss;
}

SHARDLIB_BODY void Training::run_epoch() {
  epoch_ = sampler_->epoch();
  notify(&TrainerCallback::epoch_begin);
  auto const goes_on = [&] {
    if (lag_ != Lag::none) return true;
    return !agree_on_stopping() && sampler_->epoch() == epoch_ && has_steps_left();
  };
  while (take_step() && goes_on()) {
  }
  notify(&TrainerCallback::epoch_end);
}

SHARDLIB_BODY void Training::run_passes() {
  std::pair const start{sampler_->epoch_, sampler_->position_};
  try {
    has_own_data_ = false;
    Index const rounds = sampler_->begin_step(global_batch(), data_group_.size());
    if (detail::StageLoop* const stages = stage_loop()) {
      run_stages(rounds, *stages);
    } else {
      run_rounds(rounds);
    }
    catch_up();
    notify(&TrainerCallback::step_begin);
    if (schedule_) schedule([&](double base) { return schedule_(base, report_.updates); });
  } catch (...) {
    std::tie(sampler_->epoch_, sampler_->position_) = start;
    detail::ignoring_errors([&] { discard(); });
    catch_up();  // the step before stands, and any fault of it came first
    throw;
  }
}

SHARDLIB_BODY bool Training::take_step() {
  run_passes();
  bool const pauses = update_and_decide();
  if (pauses) group_.synchronize();  // a callback may touch an average, which follows the update
  if (pauses && outcome().fault) std::rethrow_exception(outcome().fault);
  loaded_.clear();
  bool const has_data = !pauses || outcome().report.total_weight != 0 || sampler_->samples();
  if (!has_data && step_in_epoch_ == 0) {
    throw UsageError("epoch ", epoch_, " has no data: every forward pass gave a weight of 0.");
  }
  // The state is made ready for the next step before any callback can save it.
  bool const is_cut = !has_data || ++step_in_epoch_ >= limits_.steps_per_epoch.value_or(endless);
  if (is_cut && sampler_->epoch() == epoch_) sampler_->next_epoch();
  if (sampler_->epoch() != epoch_) step_in_epoch_ = 0;
  if (!has_data) return false;
  ++step_;
  lag_ = Lag::unread;
  if (pauses) end_step(Lag::none);
  return true;
}

SHARDLIB_BODY bool Training::update_and_decide() {
  bool const wants_pause = wish_ != Stop::none || is_signalled() || has_new_callback_;
  bool const runs_on =
      passes_.may_overlap && !wants_pause && (has_own_data_ || sampler_->samples());
  update({wants_pause, runs_on});
  bool const is_due = step_ + 1 >= std::min(next_pause_, limits_.max_steps.value_or(endless)) ||
                      step_in_epoch_ + 1 >= limits_.steps_per_epoch.value_or(endless) ||
                      sampler_->epoch() != epoch_;
  if (is_due || runs_on) return is_due;
  auto const [votes, is_skipped] = verdict();
  return !votes.runs_on && (votes.pauses || is_skipped);
}

SHARDLIB_BODY void Training::read_report() const {
  if (lag_ != Lag::unread || outcome().fault) return;
  double const last_rate = report_.lr;
  report_ = outcome().report;
  if (report_.skipped) report_.lr = last_rate;
  losses_.push_back(report_.loss);
  lag_ = Lag::read;
}

SHARDLIB_BODY void Training::end_step(Lag meanwhile) {
  read_report();
  validation_.reset();
  saved_validation_ = not_a_number;
  lag_ = meanwhile;
  Scope const ending{[this] { lag_ = Lag::none; }};
  notify(&TrainerCallback::step_end);
}

SHARDLIB_BODY void Training::catch_up() {
  if (lag_ == Lag::none) return;
  try {
    if (outcome().fault) std::rethrow_exception(outcome().fault);
  } catch (...) {
    // A step that fails is not counted.
    --step_;
    --step_in_epoch_;
    lag_ = Lag::none;
    throw;
  }
  if (verdict().votes.pauses) next_pause_ = step_ + 1;
  end_step(Lag::ending);
}

SHARDLIB_BODY void Training::require_on_time(std::string_view call) const {
  if (lag_ != Lag::ending) return;
  throw UsageError("a callback cannot ", call, " after step ", step_,
                   ", since the next step has begun. Have its `next_pause` return this step.");
}

SHARDLIB_BODY bool Training::agree_on_stopping() {
  if (was_stopped()) return true;
  if (is_signalled()) wish_ = Stop::signalled;
  // Neither member leaves padding, which would travel unset.
  struct Wishes {
    Index stop;
    Index pause;
  };
  Wishes agreed{static_cast<Index>(wish_), can_run_on() ? endless : 0};
  for (TrainerCallback const* const callback : callbacks_)
    agreed.pause = std::min(agreed.pause, callback->next_pause(step_));
  has_new_callback_ = false;
  auto const agree_over = [&](HostChannel const& ranks) {
    for (Wishes const& theirs : ranks.all_gather("whether to stop", agreed))
      agreed = {std::max(agreed.stop, theirs.stop), std::min(agreed.pause, theirs.pause)};
  };
  agree_over(group_.host());
  if (auto const others = other_stages()) agree_over(*others);
  stop_ = static_cast<Stop>(agreed.stop);
  next_pause_ = agreed.pause;
  return was_stopped();
}

}  // namespace shardlib
