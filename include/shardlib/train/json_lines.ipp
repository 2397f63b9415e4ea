#pragma once

#include <shardlib/train/json_lines.hpp>

#include <array>
#include <cerrno>
#include <optional>
#include <utility>

namespace shardlib {

SHARDLIB_BODY JsonLines::JsonLines(AnyGroup group, std::filesystem::path const& path, bool appends)
    : group_{std::move(group)}, name_{path.string()} {
  group_.host().together("the log", [&] {
    if (group_.rank() != 0) return;
    file_.reset(std::fopen(path.c_str(), appends ? "ae" : "we"));
    if (!file_) throw failure(errno);
  });
}

SHARDLIB_BODY JsonLines::~JsonLines() {
  if (first_error_ != 0) std::fprintf(stderr, "%s\n", failure(first_error_).what());
}

SHARDLIB_BODY void JsonLines::step_end(Training& training) {
  std::optional<double> const validation = training.validation_loss();
  if (!file_ || (!training.is_log_step() && !validation)) return;
  StepReport const& report = training.report();
  std::string const line =
      detail::concat("{\"step\": ", training.step(), field("loss", report.loss),
                     field("grad_norm", report.grad_norm), field("lr", report.lr),
                     report.loss_scale != 1 ? field("loss_scale", report.loss_scale) : "",
                     validation ? field("validation_loss", *validation) : "",
                     report.skipped ? ", \"skipped\": true}\n" : "}\n");
  std::fputs(line.c_str(), file_.get());
  if (std::fflush(file_.get()) != 0 && first_error_ == 0) first_error_ = errno;
}

SHARDLIB_BODY void JsonLines::close() {
  group_.host().together("the log", [&] {
    file_.reset();
    if (int const error = std::exchange(first_error_, 0)) throw failure(error);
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
