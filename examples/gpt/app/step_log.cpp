#include <cerrno>
#include <cinttypes>
#include <system_error>

#include "gpt/app/step_log.hpp"

namespace gpt {

StepLog::StepLog(std::filesystem::path const& path, bool appends) : name_{path.string()} {
  if (path.empty()) return;
  file_.reset(std::fopen(path.c_str(), appends ? "ae" : "we"));
  if (!file_) fail(errno);
}

void StepLog::write(sl::Index step, sl::StepReport const& report) {
  if (!file_) return;
  std::fprintf(file_.get(), "{\"step\": %" PRId64, step);
  write_number("loss", report.loss);
  write_number("grad_norm", report.grad_norm);
  write_number("lr", report.lr);
  std::fputs(report.skipped ? ", \"skipped\": true}\n" : "}\n", file_.get());
  if (std::fflush(file_.get()) != 0 && first_error_ == 0) first_error_ = errno;
}

void StepLog::close() {
  file_.reset();
  if (first_error_ != 0) fail(first_error_);
}

/// JSON has no infinity or NaN.
void StepLog::write_number(char const* key, double value) {
  sl::is_finite(value) ? std::fprintf(file_.get(), ", \"%s\": %.9g", key, value)
                       : std::fprintf(file_.get(), ", \"%s\": null", key);
}

void StepLog::fail(int error) const {
  throw sl::FileError("cannot write the log '", name_,
                      "': ", std::generic_category().message(error),
                      ". Give --log a file in a writable folder with free space.");
}

}  // namespace gpt
