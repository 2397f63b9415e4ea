#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cmath>
#include <cstdio>

#include "gpt/app/progress.hpp"

namespace gpt {
namespace {

using sl::Index;
using Line = std::array<char, 160>;

constexpr std::chrono::milliseconds redraw_period{100};

bool is_terminal() { return ::isatty(STDOUT_FILENO) != 0; }

int terminal_columns() {
  winsize size{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::array<char, 32> clock_time(double seconds) {
  long const whole = std::lround(seconds);
  std::array<char, 32> text{};
  whole < 3600 ? std::snprintf(text.data(), text.size(), "%ld:%02ld", whole / 60, whole % 60)
               : std::snprintf(text.data(), text.size(), "%ld:%02ld:%02ld", whole / 3600,
                               whole / 60 % 60, whole % 60);
  return text;
}

/// The line never wraps, because a carriage return could not then take it back.
void draw_bar(double done, Line const& status, int status_length) {
  int const room = terminal_columns() - 1;
  int const cells = std::clamp(room - status_length - 1, 0, 30);
  std::fputs("\r", stdout);
  for (int cell = 0; cell < cells; ++cell) std::fputs(cell + 1 <= done * cells ? "█" : "░", stdout);
  std::printf("%s%.*s\033[K", cells > 0 ? " " : "", room, status.data());
  std::fflush(stdout);
}

}  // namespace

Progress::Progress(Index done, Index steps, Index tokens_per_step)
    : done_{done}, steps_{steps}, tokens_per_step_{tokens_per_step}, is_terminal_{is_terminal()} {}

void Progress::update(Index step, double loss) {
  Clock::time_point const now = Clock::now();
  bool const is_last = step == steps_;
  bool const is_due = is_terminal_ ? now - last_drawn_ >= redraw_period
                                   : step * 10 / steps_ != (step - 1) * 10 / steps_;
  if (!is_due && !is_last && step != done_ + 1) return;
  last_drawn_ = now;

  double const elapsed = std::chrono::duration<double>{now - start_}.count();
  double const done = static_cast<double>(step) / static_cast<double>(steps_);
  double const pace = elapsed / static_cast<double>(step - done_);
  double const rate = static_cast<double>(tokens_per_step_) / pace;
  double const left = pace * static_cast<double>(steps_ - step);
  Line status{};
  int const length = std::snprintf(
      status.data(), status.size(), "step %" PRId64 "/%" PRId64 "  loss %.4f  %.0f tokens/s  %s %s",
      step, steps_, loss, rate, clock_time(is_last ? elapsed : left).data(),
      is_last ? "in all" : "left");
  if (is_terminal_) {
    draw_bar(done, status, length);
    if (is_last) std::puts("");
  } else {
    std::puts(status.data());
  }
}

void Progress::erase() {
  if (is_terminal()) std::fputs("\r\033[K", stdout);
  std::fflush(stdout);
}

}  // namespace gpt
