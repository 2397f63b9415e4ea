#pragma once

#include <shardlib/device/allocator.hpp>

#include <cstdint>
#include <string_view>
#include <utility>

namespace shardlib::detail {

enum class Activity : std::uint8_t { communication, update, engine };

/// What the library tells a `Trace`.
class Recorder {
 public:
  /// Returns the span's number.
  virtual std::size_t begin(Activity activity, std::string_view name, std::string_view subject,
                            NativeStream stream) = 0;
  virtual void end(std::size_t span) noexcept = 0;

 protected:
  ~Recorder() = default;
};

/// Covers the work that is queued on a stream while it lives. With no recorder it costs one test.
class [[nodiscard]] Span {
 public:
  Span(Recorder* recorder, Activity activity, std::string_view name, std::string_view subject,
       NativeStream stream)
      : recorder_{recorder},
        number_{recorder == nullptr ? 0 : recorder->begin(activity, name, subject, stream)} {}
  Span(Span const&) = delete;
  Span& operator=(Span const&) = delete;
  ~Span() {
    if (recorder_ != nullptr) recorder_->end(number_);
  }

 private:
  Recorder* recorder_;
  std::size_t number_;
};

}  // namespace shardlib::detail
