#pragma once

#include <shardlib/train/training.hpp>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

namespace shardlib {

/// Rank 0 writes a line of JSON at each log step and each validation: `step`, `loss`, `grad_norm`
/// and `lr`, and where they apply `loss_scale`, `validation_loss` and `skipped`. It holds no times,
/// so equal runs give equal files. A full disk does not end the training; see `close`.
class JsonLines final : public TrainerCallback {
 public:
  /// Collective.
  /// @throws FileError if the file cannot be created.
  JsonLines(AnyGroup group, std::filesystem::path const& path, bool appends = true)
      : group_{std::move(group)}, name_{path.string()} {
    group_.host().together("the log", [&] {
      if (group_.rank() != 0) return;
      file_.reset(std::fopen(path.c_str(), appends ? "ae" : "we"));
      if (!file_) throw failure(errno);
    });
  }

  JsonLines(JsonLines const&) = delete;
  JsonLines& operator=(JsonLines const&) = delete;

  ~JsonLines() override {
    if (first_error_ != 0) std::fprintf(stderr, "%s\n", failure(first_error_).what());
  }

  /// Writes and flushes the line, if one is due. A failure is kept for `close`.
  void step_end(Training& training) override {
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

  /// Collective. Without it, a lost line is reported on stderr.
  /// @throws FileError if any line was lost.
  void close() {
    group_.host().together("the log", [&] {
      file_.reset();
      if (int const error = std::exchange(first_error_, 0)) throw failure(error);
    });
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  /// JSON has no infinity or NaN, and always has a decimal point whatever the locale.
  static std::string field(char const* key, double value) {
    std::array<char, 32> digits{};
    std::to_chars(digits.data(), &digits.back(), value, std::chars_format::general, 9);
    return detail::concat(", \"", key, "\": ", is_finite(value) ? digits.data() : "null");
  }

  [[nodiscard]] FileError failure(int error) const {
    return FileError("cannot write the log ", detail::quote(name_), ": ", detail::errno_text(error),
                     ". Give it a file in a writable folder with free space.");
  }

  AnyGroup group_;
  std::string name_;
  std::unique_ptr<std::FILE, Close> file_;
  int first_error_ = 0;
};

}  // namespace shardlib
