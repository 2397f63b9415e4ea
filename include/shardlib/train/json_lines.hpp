#pragma once

#include <shardlib/core/descriptor.hpp>
#include <shardlib/train/training.hpp>

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>

namespace shardlib {

/// Rank 0 writes a line of JSON at each log step and each validation: `step`, `loss`, `grad_norm`
/// and `lr`, and where they apply `loss_scale`, `validation_loss` and `skipped`. It holds no times,
/// so equal runs give equal files, even if one was killed and resumed. A full disk does not end the
/// training; see `close`.
class JsonLines final : public TrainerCallback {
 public:
  /// Collective.
  /// @throws FileError if the file cannot be created.
  JsonLines(AnyGroup group, std::filesystem::path const& path, bool appends = true);
  JsonLines(JsonLines const&) = delete;
  JsonLines& operator=(JsonLines const&) = delete;

  SHARDLIB_BODY ~JsonLines() override;

  /// After a resume, removes the lines of later steps, and adds those that a full disk had refused.
  SHARDLIB_BODY void train_begin(Training& training) override;
  /// The lines that are not written yet.
  SHARDLIB_BODY State state() override;

  /// Writes and flushes the line, if one is due. A failure is kept for `close`.
  SHARDLIB_BODY void step_end(Training& training) override;

  /// Collective. Without it, a lost line is reported on stderr.
  /// @throws FileError if any line was lost.
  void close();

 private:
  /// JSON has no infinity or NaN, and always has a decimal point whatever the locale.
  static std::string field(char const* key, double value);
  void write_lines();
  /// Returns the step of the last line that stays. If that step has another loss there, the lines
  /// are another run's, and all stay.
  Index cut_after(Index step, double loss);
  [[nodiscard]] FileError failure(int error) const;

  AnyGroup group_;
  std::string name_;
  detail::Descriptor file_;
  /// Whole lines, of the first of which the file may have the start.
  std::string unwritten_;
  std::size_t written_ = 0;
  bool has_lost_lines_ = false;
  int error_ = 0;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/json_lines.ipp>
#endif
