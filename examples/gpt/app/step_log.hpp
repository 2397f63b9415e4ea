#pragma once

#include <shardlib/optim/report.hpp>

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>

namespace gpt {

/// A line of JSON for each step. It holds no times, so equal runs give equal files.
class StepLog {
 public:
  /// With an empty path it writes nothing.
  /// @throws sl::FileError if the file cannot be created.
  StepLog(std::filesystem::path const& path, bool appends);

  /// A failure is kept for `close`: a full disk should not end the training.
  void write(sl::Index step, sl::StepReport const& report);

  /// @throws sl::FileError if any line was lost.
  void close();

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  void write_number(char const* key, double value);
  [[noreturn]] void fail(int error) const;

  std::string name_;
  std::unique_ptr<std::FILE, Close> file_;
  int first_error_ = 0;
};

}  // namespace gpt
