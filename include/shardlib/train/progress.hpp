#pragma once

#include <shardlib/train/training.hpp>

#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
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

inline std::string fixed(double value, int decimals) {
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), std::abs(value) < 1e15 ? "%.*f" : "%.*e", decimals,
                value);
  return digits.data();
}

/// A line on a terminal that is drawn again and again.
class ProgressBar {
 public:
  static bool is_terminal() { return ::isatty(STDOUT_FILENO) != 0; }

  /// The line never wraps, because a carriage return could not then take it back.
  static void draw(std::optional<double> done, std::string const& status) {
    winsize size{};
    int const room =
        (::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80) - 1;
    int const cells = done ? std::clamp(room - static_cast<int>(status.size()) - 1, 0, 30) : 0;
    std::fputs("\r", stdout);
    for (int cell = 0; cell < cells; ++cell)
      std::fputs(cell + 1 <= done.value_or(0) * cells ? "█" : "░", stdout);
    std::printf("%s%.*s\033[K", cells > 0 ? " " : "", room, status.c_str());
    std::fflush(stdout);
  }

  static void erase() {
    if (is_terminal()) std::fputs("\r\033[K", stdout);
    std::fflush(stdout);
  }

  static std::string clock_time(double seconds) {
    long const whole = std::lround(seconds);
    std::array<char, 32> text{};
    whole < 3600 ? std::snprintf(text.data(), text.size(), "%ld:%02ld", whole / 60, whole % 60)
                 : std::snprintf(text.data(), text.size(), "%ld:%02ld:%02ld", whole / 3600,
                                 whole / 60 % 60, whole % 60);
    return text.data();
  }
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
  void step_end(Training& training) override {
    pace_.add(training.report().total_weight);
    if (!training.is_log_step()) return;
    rate_ = std::exchange(pace_, {}).rate();
    if (!prints_ || training.group().rank() != 0) return;
    detail::ProgressBar::erase();
    std::printf("epoch %lld  step %lld  loss %.4f  perplexity %.2f  lr %.3g  %.0f %s/s\n",
                static_cast<long long>(training.epoch()), static_cast<long long>(training.step()),
                training.report().loss, training.perplexity(), training.report().lr, rate_,
                unit_.c_str());
  }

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
  void train_begin(Training& training) override {
    pace_ = {};
    first_ = training.step();
    drawn_at_ = 0;
  }

  /// Writes to stdout, on a terminal about ten times a second at most. It is not collective.
  void step_end(Training& training) override {
    if (training.group().rank() != 0) return;
    pace_.add(training.report().total_weight);
    std::optional<double> const validation = training.validation_loss();
    if (validation) {
      erase();
      std::puts(detail::concat("step ", training.step(), "  validation loss ",
                               detail::fixed(*validation, 6))
                    .c_str());
    }
    if (is_due(training) || (validation && is_terminal_)) show(training);
  }

  /// Ends the bar's line, which stays on the screen.
  void train_end(Training& /*training*/) override {
    if (std::exchange(is_drawn_, false)) std::puts("");
  }

 private:
  using Bar = detail::ProgressBar;

  [[nodiscard]] bool is_due(Training const& training) const {
    Index const step = training.step();
    std::optional<Index> const last = training.last_step();
    if (step == first_ + 1 || step == last) return true;
    if (is_terminal_) return pace_.seconds() - drawn_at_ >= 0.1;
    return last && *last > 0 ? step * 10 / *last != (step - 1) * 10 / *last
                             : training.is_log_step();
  }

  void show(Training const& training) {
    drawn_at_ = pace_.seconds();
    Index const last = training.last_step().value_or(0);
    auto const taken = static_cast<double>(training.step() - first_);
    auto const left = static_cast<double>(last - training.step());
    std::string const status = detail::concat(
        "step ", training.step(), last > 0 ? detail::concat('/', last) : "", "  loss ",
        detail::fixed(training.report().loss, 4), "  ", detail::fixed(pace_.rate(), 0), ' ', unit_,
        "/s  ", Bar::clock_time(left > 0 ? drawn_at_ / taken * left : drawn_at_),
        left > 0 ? " left" : " in all");
    if (!is_terminal_) {
      std::puts(status.c_str());
      std::fflush(stdout);
      return;
    }
    Bar::draw(last > 0 ? std::optional{1 - left / static_cast<double>(last)} : std::nullopt,
              status);
    is_drawn_ = true;
  }

  std::string unit_;
  bool is_terminal_ = Bar::is_terminal();
  bool is_drawn_ = false;
  detail::Pace pace_;
  Index first_ = 0;
  double drawn_at_ = 0;
};

}  // namespace shardlib
