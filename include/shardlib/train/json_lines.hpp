#pragma once

#include <shardlib/train/training.hpp>

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>

namespace shardlib {

/// Rank 0 writes a line of JSON at each log step and each validation: `step`, `loss`, `grad_norm`
/// and `lr`, and where they apply `loss_scale`, `validation_loss` and `skipped`. It holds no times,
/// so equal runs give equal files. A full disk does not end the training; see `close`.
class JsonLines final : public TrainerCallback {
 public:
  /// Collective.
  /// @throws FileError if the file cannot be created.
  JsonLines(AnyGroup group, std::filesystem::path const& path, bool appends = true);
  JsonLines(JsonLines const&) = delete;
  JsonLines& operator=(JsonLines const&) = delete;

  SHARDLIB_BODY ~JsonLines() override;

  /// Writes and flushes the line, if one is due. A failure is kept for `close`.
  SHARDLIB_BODY void step_end(Training& training) override;

  /// Collective. Without it, a lost line is reported on stderr.
  /// @throws FileError if any line was lost.
  void close();

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  /// JSON has no infinity or NaN, and always has a decimal point whatever the locale.
  static std::string field(char const* key, double value);
  [[nodiscard]] FileError failure(int error) const;

  AnyGroup group_;
  std::string name_;
  std::unique_ptr<std::FILE, Close> file_;
  int first_error_ = 0;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/json_lines.ipp>
#endif
