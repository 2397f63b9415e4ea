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
  /// Collective. Rank 0 opens the file, and empties it unless `appends` is on.
  /// @throws FileError if the file cannot be created.
  JsonLines(AnyGroup group, std::filesystem::path const& path, bool appends = true);
  JsonLines(JsonLines const&) = delete;
  JsonLines& operator=(JsonLines const&) = delete;

  SHARDLIB_BODY ~JsonLines() override;

  /// After a resume, removes the lines of later steps, and adds those that a full disk had refused.
  SHARDLIB_BODY void train_begin(Training& training) override;
  /// A checkpoint keeps the lines that could not be written yet.
  SHARDLIB_BODY State state() override;

  /// Writes and flushes the line, if one is due. A failure is kept for `close`.
  SHARDLIB_BODY void step_end(Training& training) override;

  /// It only reads, so it needs none.
  [[nodiscard]] Index next_pause(Index /*step*/) const override { return Training::endless; }

  /// Collective. Closes the file. Without this call, the destructor reports a lost line on stderr.
  /// @throws FileError if any line was lost.
  void close();

 private:
  void write_lines();
  /// Cuts off the file's lines after `step`, and returns the step of the last line that stays. If
  /// the file gives that step another loss, its lines are another run's, and all stay.
  Index cut_after(Index step, double loss);
  [[nodiscard]] FileError failure(int error) const;

  AnyGroup group_;
  std::string name_;
  detail::Descriptor file_;
  /// Whole lines that wait to be written. The file has the first `written_` bytes of them.
  std::string unwritten_;
  std::size_t written_ = 0;
  bool has_lost_lines_ = false;
  int error_ = 0;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/json_lines.ipp>
#endif
