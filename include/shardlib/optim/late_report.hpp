#pragma once

#include <shardlib/optim/step.hpp>

#include <exception>
#include <optional>
#include <span>

namespace shardlib::detail {

/// What a step has found before it updates anything. It is the same on every rank.
struct StepVerdict {
  Votes votes;
  bool is_skipped;
};

/// How a step has ended. It is the same on every rank.
struct StepOutcome {
  StepReport report;
  /// What reading the report would have thrown.
  std::exception_ptr fault;
};

/// A point of a stream that the host can wait for, within a group's deadline, while later work
/// stays queued. That deadline covers only whole streams, so this has one that does nothing but
/// wait.
template <class Place>
class Milestone {
 public:
  void mark(StreamRef<Place> stream) { order_after(StreamRef<Place>{waiter_}, stream, passed_); }
  void await(Group<Place> const& group) const { group.synchronize(waiter_); }

 private:
  typename Place::Stream waiter_;
  typename Place::Event passed_;
};

/// Takes steps, and brings what they find to pinned memory, where the host can wait for it while
/// later work keeps the stream busy.
template <class Place>
class LateReport {
 public:
  explicit LateReport(Group<Place> const& group)
      : group_{group}, landing_{1, {}, host_allocator_of<Place>()} {}

  /// Collective. As `shardlib::step`, with this rank's votes in the norm's exchange. The outcome of
  /// the step before must have been asked for.
  PendingReport<Place> step(std::span<Optimizer<Place>* const> all,
                            ClipperRef<Place> const& clipper, Votes own, StreamRef<Place> stream) {
    NormReducer<Place>& first = *all.front();
    first.votes_ = own;
    Stepper<Place>::measure(all, clipper.norm, clipper.label.data(), stream);
    Place::copy(&landing_.data()->tally, first.tally_, sizeof(Tally), stream);
    measured_.mark(stream);
    pending_ = Stepper<Place>::apply(all, clipper, stream);
    Place::copy(&landing_.data()->report, first.report_, sizeof(StepReport), stream);
    applied_.mark(stream);
    return *pending_;
  }

  // These are about the last step, and are not collective. They wait within the group's deadline.

  /// It does not wait for the update.
  [[nodiscard]] StepVerdict verdict() const {
    if (pending_) measured_.await(group_);
    Tally const& tally = landing_.data()->tally;
    return {{tally.votes_to_pause != 0, tally.votes_to_run_on != 0}, tally.skips()};
  }

  StepOutcome const& outcome() {
    if (!pending_) return outcome_;
    applied_.await(group_);
    outcome_ = {landing_.data()->report, nullptr};
    try {
      pending_->require_sound(outcome_.report);
    } catch (Error const&) {
      outcome_.fault = std::current_exception();
    }
    pending_.reset();
    return outcome_;
  }

  /// As `last.read()`, but a fault that `outcome` has given already is not thrown again.
  [[nodiscard]] StepReport read_again(PendingReport<Place> const& last) const {
    if (!outcome_.fault) return last.read();
    StepReport report{};
    read_back(group_, &report, last.data(), sizeof(report), last.stream());
    return report;
  }

 private:
  struct Landing {
    Tally tally;
    StepReport report;
  };

  Group<Place> group_;
  Buffer<Landing, Cpu> landing_;
  Milestone<Place> measured_;
  Milestone<Place> applied_;
  std::optional<PendingReport<Place>> pending_;
  StepOutcome outcome_{};
};

}  // namespace shardlib::detail
