#pragma once

#include <shardlib/core/access.hpp>
#include <shardlib/device/allocator.hpp>

#include <cstdint>
#include <string_view>
#include <utility>

namespace shardlib {

/// What a span of a trace shows.
enum class Activity : std::uint8_t { communication, update, engine };

namespace detail {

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

}  // namespace detail

/// Covers the work that is queued on a stream while it lives. With no recorder it costs one test.
class [[nodiscard]] TraceSpan {
 public:
  TraceSpan(TraceSpan const&) = delete;
  TraceSpan& operator=(TraceSpan const&) = delete;
  ~TraceSpan() {
    if (recorder_ != nullptr) recorder_->end(number_);
  }

 private:
  friend struct detail::Access;

  TraceSpan(detail::Recorder* recorder, Activity activity, std::string_view name,
            std::string_view subject, NativeStream stream)
      : recorder_{recorder},
        number_{recorder == nullptr ? 0 : recorder->begin(activity, name, subject, stream)} {}

  detail::Recorder* recorder_;
  std::size_t number_;
};

}  // namespace shardlib
