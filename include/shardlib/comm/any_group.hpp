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

}  // namespace detail

/// A group of any placement, and the stream to work on, for code that only moves bytes. Where a
/// function takes one, pass `group` for the group's own stream, or `{group, stream}`.
class AnyGroup {
 public:
  /// Not collective. It keeps the group alive.
  template <class Place>
  AnyGroup(Group<Place> const& group) : AnyGroup(group, group.stream()) {}

  /// The same, on a stream that must outlive this and its copies.
  template <class Place>
  AnyGroup(Group<Place> const& group, StreamRef<Place> stream)
      : owner_{std::make_shared<Group<Place> const>(group)},
        transport_{state_of(group).transport.get()},
        stream_{stream.native()},
        home_{group.stream().native()},
        memory_{Place::memory},
        allocator_{group.allocator()},
        host_allocator_{detail::host_allocator_of<Place>()},
        copy_rows_{[](RowCopy const& rows, NativeStream on) {
          Place::copy_rows(rows, detail::stream_from<Place>(on));
        }} {}

  /// @{
  /// These are the same as the group's own.
  [[nodiscard]] int rank() const { return transport_->rank(); }
  [[nodiscard]] int size() const { return transport_->size(); }
  [[nodiscard]] HostChannel host() const { return detail::host_of(*transport_); }
  [[nodiscard]] Lineage& lineage() const { return transport_->lineage(); }
  /// @}
  /// The stream that it was given, or else the group's own.
  [[nodiscard]] NativeStream stream() const { return stream_; }
  /// Where its collectives work.
  [[nodiscard]] Memory memory() const { return memory_; }
  /// How much is best staged for one peer at a time. A multiple of 8.
  [[nodiscard]] std::size_t chunk_bytes() const { return transport_->chunk_bytes(); }

  /// Waits for `stream()`, or another, within the deadline. It is not collective.
  /// @{
  void synchronize() const { synchronize(stream_); }
  void synchronize(NativeStream stream) const { transport_->synchronize(stream); }
  /// @}

  /// @{
  /// These copy on `stream()`. With pageable memory they have no deadline, so synchronize first.
  void copy_rows(RowCopy const& rows) const { copy_rows_(rows, stream_); }
  void copy(void* to, void const* from, std::size_t bytes) const {
    copy_rows({to, bytes, from, bytes, bytes, 1});
  }
  /// @}

  /// Collective. `Group::allocate`, in bytes.
  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const {
    return transport_->allocate(
        {.operation = detail::Operation::allocate, .count = static_cast<Index>(bytes)});
  }

  /// Allocates in `memory()` for this rank alone, ready for any stream. Synchronize before freeing.
  [[nodiscard]] std::shared_ptr<void> allocate_local(std::size_t bytes) const {
    std::shared_ptr<void> memory = detail::allocate(allocator_, bytes, home_);
    synchronize(home_);
    return memory;
  }

  /// Allocates host memory for this rank alone. It is pinned if the group is on GPUs.
  [[nodiscard]] std::shared_ptr<void> allocate_on_host(std::size_t bytes) const {
    return detail::allocate(host_allocator_, bytes, nullptr);
  }

  /// Collective, on `stream()` or another. An all-to-all with a run of any address for each rank.
  /// @{
  void all_to_all(std::span<Outgoing const> sends, std::span<Incoming const> receives, DType dtype,
                  std::string_view label = {}) const {
    all_to_all(sends, receives, dtype, label, stream_);
  }
  void all_to_all(std::span<Outgoing const> sends, std::span<Incoming const> receives, DType dtype,
                  std::string_view label, NativeStream stream) const {
    transport_->all_to_all({.operation = detail::Operation::uneven_all_to_all,
                            .dtype = dtype,
                            .label = detail::Call::make_label(label)},
                           sends, receives, stream);
  }
  /// @}

 private:
  std::shared_ptr<void const> owner_;
  detail::Transport* transport_;
  NativeStream stream_;
  NativeStream home_;
  Memory memory_;
  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<Allocator> host_allocator_;
  void (*copy_rows_)(RowCopy const&, NativeStream);
};

}  // namespace shardlib
