#pragma once

#include <shardlib/comm/group.hpp>

#include <memory>

namespace shardlib {
namespace detail {

template <class Place>
StreamRef<Place> stream_from([[maybe_unused]] NativeStream native) {
  if constexpr (Place::memory == Memory::device) {
    return static_cast<decltype(std::declval<StreamRef<Place>>().get())>(native);
  } else {
    return {};
  }
}

/// What code that only moves bytes needs of a group and a stream. That code is then no template.
class ErasedGroup {
 public:
  /// Keeps the group alive, and borrows the stream.
  template <class Place>
  ErasedGroup(Group<Place> const& group, StreamRef<Place> stream)
      : owner_{std::make_shared<Group<Place> const>(group)},
        transport_{state_of(group).transport.get()},
        stream_{stream.native()},
        home_{group.stream().native()},
        memory_{Place::memory},
        allocator_{group.allocator()},
        host_allocator_{host_allocator_of<Place>()},
        copy_rows_{[](RowCopy const& rows, NativeStream on) {
          Place::copy_rows(rows, stream_from<Place>(on));
        }} {}

  [[nodiscard]] Transport& transport() const { return *transport_; }
  [[nodiscard]] NativeStream stream() const { return stream_; }
  [[nodiscard]] Memory memory() const { return memory_; }

  /// @{
  /// On `stream()`. With pageable memory they wait with no deadline, so synchronize first.
  void copy_rows(RowCopy const& rows) const { copy_rows_(rows, stream_); }
  void copy(void* to, void const* from, std::size_t bytes) const {
    copy_rows({to, bytes, from, bytes, bytes, 1});
  }
  /// @}

  /// In `memory()`, and ready for any stream. Synchronize before freeing it.
  [[nodiscard]] Allocation allocate(std::size_t bytes) const {
    Allocation memory = detail::allocate(allocator_, bytes, home_);
    transport_->synchronize(home_);
    return memory;
  }

  /// Pinned, if the group is on GPUs.
  [[nodiscard]] Allocation allocate_on_host(std::size_t bytes) const {
    return detail::allocate(host_allocator_, bytes, nullptr);
  }

 private:
  std::shared_ptr<void const> owner_;
  Transport* transport_;
  NativeStream stream_;
  NativeStream home_;
  Memory memory_;
  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<Allocator> host_allocator_;
  void (*copy_rows_)(RowCopy const&, NativeStream);
};

}  // namespace detail

/// A group of any placement, and the stream to work on. Where a function takes one, pass `group`
/// for the group's own stream, or `{group, stream}`.
class AnyGroup {
 public:
  /// Not collective. It keeps the group alive.
  template <class Place>
  AnyGroup(Group<Place> const& group) : state_{group, group.stream()} {}

  /// The same, on a stream that must outlive this and its copies.
  template <class Place>
  AnyGroup(Group<Place> const& group, StreamRef<Place> stream) : state_{group, stream} {}

  /// @{
  /// As for `Group`.
  [[nodiscard]] int rank() const { return state_.transport().rank(); }
  [[nodiscard]] int size() const { return state_.transport().size(); }
  [[nodiscard]] HostChannel host() const { return detail::host_of(state_.transport()); }
  /// @}
  /// The one that it was given, or the group's own.
  [[nodiscard]] NativeStream stream() const { return state_.stream(); }
  /// Where its collectives work.
  [[nodiscard]] Memory memory() const { return state_.memory(); }

  /// Waits for `stream()`, within the deadline. It is not collective.
  void synchronize() const { state_.transport().synchronize(stream()); }

  /// The library's way in.
  friend detail::ErasedGroup const& state_of(AnyGroup const& group) { return group.state_; }

 private:
  detail::ErasedGroup state_;
};

}  // namespace shardlib
