#pragma once

#include <shardlib/train/progress.hpp>

#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>

namespace shardlib {

namespace detail {

inline std::string fixed(double value, int decimals) {
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), std::abs(value) < 1e15 ? "%.*f" : "%.*e", decimals,
                value);
  return digits.data();
}

SHARDLIB_BODY void ProgressBar::draw(std::optional<double> done, std::string const& status) {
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

SHARDLIB_BODY void ProgressBar::erase() {
  if (is_terminal()) std::fputs("\r\033[K", stdout);
  std::fflush(stdout);
}

SHARDLIB_BODY std::string ProgressBar::clock_time(double seconds) {
  long const whole = std::lround(seconds);
  std::array<char, 32> text{};
  whole < 3600 ? std::snprintf(text.data(), text.size(), "%ld:%02ld", whole / 60, whole % 60)
               : std::snprintf(text.data(), text.size(), "%ld:%02ld:%02ld", whole / 3600,
                               whole / 60 % 60, whole % 60);
  return text.data();
}

}  // namespace detail

SHARDLIB_BODY void Throughput::step_end(Training& training) {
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

SHARDLIB_BODY void Progress::train_begin(Training& training) {
  pace_ = {};
  first_ = training.step();
  drawn_at_ = 0;
}

SHARDLIB_BODY void Progress::step_end(Training& training) {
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

SHARDLIB_BODY void Progress::train_end(Training& /*training*/) {
  if (std::exchange(is_drawn_, false)) std::puts("");
}

SHARDLIB_BODY bool Progress::is_due(Training const& training) const {
  Index const step = training.step();
  std::optional<Index> const last = training.last_step();
  if (step == first_ + 1 || step == last) return true;
  if (is_terminal_) return pace_.seconds() - drawn_at_ >= 0.1;
  return last && *last > 0 ? step * 10 / *last != (step - 1) * 10 / *last : training.is_log_step();
}

SHARDLIB_BODY void Progress::show(Training const& training) {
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
  Bar::draw(last > 0 ? std::optional{1 - left / static_cast<double>(last)} : std::nullopt, status);
  is_drawn_ = true;
}

}  // namespace shardlib
