#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/core/view.hpp>
#include <shardlib/device/allocator.hpp>

#include <concepts>
#include <cstddef>
#include <memory>
#include <string_view>

namespace shardlib {

/// Rows of equal length, which start a pitch apart. All are counted in bytes.
struct RowCopy {
  /// @{
  /// The destination's first row, and the step from the start of one row to the next.
  void* to;
  std::size_t to_pitch;
  /// @}
  /// @{
  /// The same for the source.
  void const* from;
  std::size_t from_pitch;
  /// @}
  std::size_t row_bytes;  ///< At most either pitch.
  std::size_t rows;       ///< A count of rows, which may be zero.
};

/// Where memory lives and where work runs. `Cpu` is the model to read.
///
/// Work is queued on streams and runs in order. `stream.wait(event)` holds a stream's later work
/// until the event's latest `record` has been reached; an event never recorded holds nothing.
template <class P>
concept Placement = requires(typename P::Stream owner, typename P::StreamRef stream,
                             typename P::Event event, void* data, std::size_t bytes) {
  { P::memory } -> std::convertible_to<Memory>;
  { P::default_allocator() } -> std::same_as<std::shared_ptr<Allocator>>;
  { P::urgent_stream() } -> std::same_as<typename P::Stream>;
  { owner } -> std::convertible_to<typename P::StreamRef>;
  { stream.native() } -> std::same_as<NativeStream>;
  event.record(stream);
  stream.wait(event);
  stream.synchronize();
  P::copy(data, data, bytes, stream);
  P::copy_rows(RowCopy{}, stream);
  P::zero(data, bytes, stream);
  P::require_accessible(data, std::string_view{});
};

/// A borrowed stream.
template <class Place>
using StreamRef = typename Place::StreamRef;

namespace detail {

template <class Place>
constexpr bool check_placement() {
  static_assert(Placement<Place>,
                "shardlib: Place needs `memory`, `Stream`, `StreamRef`, `Event`, "
                "`urgent_stream`, `default_allocator`, `copy`, `copy_rows`, `zero` and "
                "`require_accessible`; see Cpu for a model");
  return true;
}

/// Holds `later`'s next work until what is queued on `earlier` is done. `event` is overwritten.
template <class Event, class Stream>
void order_after(Stream later, Stream earlier, Event& event) {
  event.record(earlier);
  later.wait(event);
}

/// Lets an owner's memory be used on any stream and still be freed in the order of its own.
/// Declare it after the buffers, so that it is destroyed before them.
template <class Place>
class LastUse {
 public:
  explicit LastUse(StreamRef<Place> home) : home_{home} {}
  LastUse(LastUse const&) = delete;
  LastUse& operator=(LastUse const&) = delete;
  ~LastUse() {
    ignoring_errors([&] { home_.wait(event_); });  // the frees that follow are queued there
  }

  void record(StreamRef<Place> stream) { event_.record(stream); }
  void try_record(StreamRef<Place> stream) noexcept {
    ignoring_errors([&] { record(stream); });
  }

  /// Holds `stream` until the last use has ended.
  void order(StreamRef<Place> stream) const { stream.wait(event_); }

 private:
  StreamRef<Place> home_;
  typename Place::Event event_;
};

}  // namespace detail
}  // namespace shardlib
