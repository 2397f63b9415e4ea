#pragma once

#include <shardlib/train/training.hpp>

#include <unistd.h>

#include <chrono>
#include <optional>
#include <string>
#include <utility>

namespace shardlib {
namespace detail {

/// Adds up steps' weights, which are tokens or samples over all ranks, against the clock.
class Pace {
 public:
  void add(double weight) { weight_ += weight; }
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>{Clock::now() - start_}.count();
  }
  [[nodiscard]] double rate() const { return weight_ / seconds(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
  double weight_ = 0;
};

/// A line on a terminal that is drawn again and again.
class ProgressBar {
 public:
  static bool is_terminal() { return ::isatty(STDOUT_FILENO) != 0; }

  /// The line never wraps, because a carriage return could not then take it back.
  static void draw(std::optional<double> done, std::string const& status);
  static void erase();
  static std::string clock_time(double seconds);
};

}  // namespace detail

/// Measures the weight that all ranks get through in a second, between log steps. Rank 0 prints it
/// with the loss, the perplexity and the rate.
class Throughput final : public TrainerCallback {
 public:
  /// `unit` is what micro-batches' weights count.
  explicit Throughput(std::string unit = "tokens", bool prints = true)
      : unit_{std::move(unit)}, prints_{prints} {}

  /// Over the last interval, by this rank's clock.
  [[nodiscard]] double rate() const { return rate_; }

  /// Starts the clock.
  void train_begin(Training& /*training*/) override { pace_ = {}; }

  /// Counts the step's weight. A log step ends the interval. It is not collective.
  SHARDLIB_BODY void step_end(Training& training) override;

  /// It only reads, so it needs none.
  [[nodiscard]] Index next_pause(Index /*step*/) const override { return Training::endless; }

 private:
  std::string unit_;
  bool prints_;
  detail::Pace pace_;
  double rate_ = 0;
};

/// Rank 0 shows how training goes, and each validation loss. On a terminal that is a bar. Elsewhere
/// it is a line for each tenth of the run, or for each log step if the run's length is unknown.
class Progress final : public TrainerCallback {
 public:
  /// `unit` is what micro-batches' weights count.
  explicit Progress(std::string unit = "tokens") : unit_{std::move(unit)} {}

  /// Clears any bar, so that a message can take its line.
  static void erase() { Bar::erase(); }

  /// Starts the clock. The time left is judged from the steps of this call of `train`.
  SHARDLIB_BODY void train_begin(Training& training) override;

  /// Writes to stdout, on a terminal about ten times a second at most. It is not collective.
  SHARDLIB_BODY void step_end(Training& training) override;

  /// Ends the bar's line, which stays on the screen.
  SHARDLIB_BODY void train_end(Training& /*training*/) override;

  /// It only reads, so it needs none.
  [[nodiscard]] Index next_pause(Index /*step*/) const override { return Training::endless; }

 private:
  using Bar = detail::ProgressBar;

  [[nodiscard]] bool is_due(Training const& training) const;
  void show(Training const& training);

  std::string unit_;
  bool is_terminal_ = Bar::is_terminal();
  bool is_drawn_ = false;
  detail::Pace pace_;
  Index first_ = 0;
  double drawn_at_ = 0;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/progress.ipp>
#endif
