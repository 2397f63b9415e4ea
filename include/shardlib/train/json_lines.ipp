#pragma once

#include <shardlib/checkpoint/disk/file.hpp>
#include <shardlib/train/json_lines.hpp>

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <optional>
#include <utility>

namespace shardlib {
namespace detail {

inline constexpr std::string_view line_start = "{\"step\": ";

/// Zero for a line that is not ours.
inline Index step_of_line(std::string_view line) {
  Index step = 0;
  if (line.starts_with(line_start))
    std::from_chars(line.data() + line_start.size(), line.data() + line.size(), step);
  return step;
}

}  // namespace detail

SHARDLIB_BODY JsonLines::JsonLines(AnyGroup group, std::filesystem::path const& path, bool appends)
    : group_{std::move(group)}, name_{path.string()} {
  group_.host().together("the log", [&] {
    if (group_.rank() != 0) return;
    file_ = detail::Descriptor{::open(
        path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_APPEND | (appends ? 0 : O_TRUNC), 0666)};
    if (!file_) throw failure(errno);
  });
}

SHARDLIB_BODY JsonLines::~JsonLines() {
  if (file_ && (has_lost_lines_ || !unwritten_.empty()))
    std::fprintf(stderr, "%s\n", failure(error_).what());
}

SHARDLIB_BODY State JsonLines::state() {
  auto const assign = [this](std::string const& text) -> std::function<void()> {
    return [this, text] {
      unwritten_ = file_ ? text : "";
      written_ = 0;
    };
  };
  return detail::own_value({detail::concat("json_lines.optional.", detail::hash_text(name_)),
                            [this] { return unwritten_; }, assign, true});
}

SHARDLIB_BODY void JsonLines::train_begin(Training& training) {
  if (!file_ || written_ > 0) return;
  // A job with no step to take may be reading the checkpoints of one that is writing this log.
  bool const goes_on = training.has_just_resumed() &&
                       training.last_step().value_or(Training::endless) > training.step();
  Index const last =
      cut_after(goes_on ? training.step() : Training::endless, training.report().loss);
  while (!unwritten_.empty() && detail::step_of_line(unwritten_) <= last)
    unwritten_.erase(0, std::min(unwritten_.find('\n'), unwritten_.size()) + 1);
  write_lines();
}

SHARDLIB_BODY Index JsonLines::cut_after(Index step, double loss) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(name_, ignored)) return 0;
  detail::File const file = detail::File::open(name_);
  constexpr std::uint64_t longest_line = 512;
  std::uint64_t end = file.size();
  Index last = 0;
  while (end > 0) {
    std::string const tail =
        file.read_text(end - std::min(end, longest_line), std::min(end, longest_line));
    std::string const line =
        tail.substr(std::string_view{tail}.substr(0, tail.size() - 1).rfind('\n') + 1);
    bool const is_ours =
        line.starts_with(detail::line_start) || detail::line_start.starts_with(line);
    last = detail::step_of_line(line);
    if (!is_ours && !line.ends_with('\n') && ::write(file_.get(), "\n", 1) != 1)
      throw failure(errno);
    if (last == step && line.ends_with('\n') && loss != 0 &&
        line.find(field("loss", loss)) == std::string::npos)
      return 0;
    if (!is_ours || (line.ends_with('\n') && last <= step)) break;
    end -= line.size();
  }
  if (end < file.size() && ::ftruncate(file_.get(), static_cast<off_t>(end)) != 0)
    throw failure(errno);
  return end == 0 ? 0 : last;
}

SHARDLIB_BODY void JsonLines::write_lines() {
  while (written_ < unwritten_.size()) {
    ssize_t const bytes =
        ::write(file_.get(), unwritten_.data() + written_, unwritten_.size() - written_);
    if (bytes < 0 && errno == EINTR) continue;
    if (bytes <= 0) {
      error_ = errno;
      break;
    }
    written_ += static_cast<std::size_t>(bytes);
  }
  std::size_t const whole = std::string_view{unwritten_}.substr(0, written_).rfind('\n') + 1;
  unwritten_.erase(0, whole);
  written_ -= whole;
}

SHARDLIB_BODY void JsonLines::step_end(Training& training) {
  std::optional<double> const validation = training.validation_loss();
  if (!file_ || (!training.is_log_step() && !validation)) return;
  StepReport const& report = training.report();
  std::string const line =
      detail::concat(detail::line_start, training.step(), field("loss", report.loss),
                     field("grad_norm", report.grad_norm), field("lr", report.lr),
                     report.loss_scale != 1 ? field("loss_scale", report.loss_scale) : "",
                     validation ? field("validation_loss", *validation) : "",
                     report.skipped ? ", \"skipped\": true}\n" : "}\n");
  // They wait in checkpoints, whose values have a limit.
  constexpr std::size_t most_unwritten = std::size_t{1} << 19;
  unwritten_.size() < most_unwritten ? void(unwritten_ += line) : void(has_lost_lines_ = true);
  write_lines();
}

SHARDLIB_BODY void JsonLines::close() {
  group_.host().together("the log", [&] {
    if (!file_) return;
    write_lines();
    file_ = {};
    if (has_lost_lines_ || !unwritten_.empty()) throw failure(error_);
  });
}

SHARDLIB_BODY std::string JsonLines::field(char const* key, double value) {
  std::array<char, 32> digits{};
  std::to_chars(digits.data(), &digits.back(), value, std::chars_format::general, 9);
  return detail::concat(", \"", key, "\": ", is_finite(value) ? digits.data() : "null");
}

SHARDLIB_BODY FileError JsonLines::failure(int error) const {
  return FileError("cannot write the log ", detail::quote(name_), ": ", detail::errno_text(error),
                   ". Give it a file in a writable folder with free space.");
}

}  // namespace shardlib
