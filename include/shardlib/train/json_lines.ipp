#pragma once

#include <shardlib/core/json_tree.hpp>
#include <shardlib/storage/file.hpp>
#include <shardlib/train/json_lines.hpp>

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <utility>

namespace shardlib {
namespace detail {

/// What tells a line of a log from other text, even if the line was cut short.
inline constexpr std::string_view line_start = "{\"step\":";
inline constexpr std::uint64_t longest_log_line = 512;

/// The number under `key` in the first line of `lines`. It is zero if that line has none.
inline double logged_number(std::string_view lines, char const* key) {
  std::string_view const line = lines.substr(0, lines.find('\n')).substr(0, longest_log_line);
  Json const record = Json::parse(line.begin(), line.end(), nullptr, false);
  auto const found = record.find(key);
  return found != record.end() && found->is_number() ? found->get<double>() : 0;
}

/// Zero for a line that is not a whole one of ours.
inline Index step_of_line(std::string_view lines) {
  constexpr double most = 0x1p62;
  if (!lines.starts_with(line_start)) return 0;
  return static_cast<Index>(std::clamp(logged_number(lines, "step"), 0.0, most));
}

/// Whether a line is what a step with this loss would have written.
inline bool has_loss(std::string_view line, double loss) {
  Json const rounded = json_number(loss);
  return logged_number(line, "loss") == (rounded.is_null() ? 0 : rounded.get<double>());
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
  return value(HeldValue{detail::concat("json_lines.optional.", detail::hash_text(name_)),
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
  std::uint64_t end = file.size();
  Index last = 0;
  while (end > 0) {
    std::uint64_t const bytes = std::min(end, detail::longest_log_line);
    std::string const tail = file.read_text(end - bytes, bytes);
    std::string const line =
        tail.substr(std::string_view{tail}.substr(0, tail.size() - 1).rfind('\n') + 1);
    bool const is_ours =
        line.starts_with(detail::line_start) || detail::line_start.starts_with(line);
    last = detail::step_of_line(line);
    if (!is_ours && !line.ends_with('\n') && ::write(file_.get(), "\n", 1) != 1)
      throw failure(errno);
    if (last == step && line.ends_with('\n') && loss != 0 && !detail::has_loss(line, loss))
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
  detail::Json figures;
  figures["loss"] = detail::json_number(report.loss);
  figures["grad_norm"] = detail::json_number(report.grad_norm);
  figures["lr"] = detail::json_number(report.lr);
  if (report.loss_scale != 1) figures["loss_scale"] = detail::json_number(report.loss_scale);
  if (validation) figures["validation_loss"] = detail::json_number(*validation);
  if (report.skipped) figures["skipped"] = true;
  // Unwritten lines wait in checkpoints, whose values have a limit.
  constexpr std::size_t most_unwritten = std::size_t{1} << 19;
  if (unwritten_.size() < most_unwritten) {
    // The library sorts its keys, but the step must come first to mark the line as ours.
    unwritten_ +=
        detail::concat(detail::line_start, training.step(), ',', figures.dump().substr(1), '\n');
  } else {
    has_lost_lines_ = true;
  }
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

SHARDLIB_BODY FileError JsonLines::failure(int error) const {
  return FileError("cannot write the log ", detail::quote(name_), ": ", detail::errno_text(error),
                   ". Give it a file in a writable folder with free space.");
}

}  // namespace shardlib
