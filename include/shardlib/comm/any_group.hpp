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
        }} {
    if constexpr (requires { Place::is_on_device(nullptr); }) is_on_device_ = Place::is_on_device;
  }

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
  /// Whether `data` is in a GPU's memory. A group of CPUs takes all to be the host's.
  [[nodiscard]] bool is_on_device(void const* data) const {
    return is_on_device_ != nullptr && is_on_device_(data);
  }
  /// Whether ranks can read each other's memory.
  [[nodiscard]] bool shares_memory() const { return transport_->peer_memory() != nullptr; }
  /// How much is best staged for one peer at a time. A multiple of 8.
  [[nodiscard]] std::size_t chunk_bytes() const { return transport_->chunk_bytes(); }

  /// Waits for `stream()`, or another, within the deadline. It is not collective.
  /// @{
  void synchronize() const { synchronize(stream_); }
  void synchronize(NativeStream stream) const { transport_->synchronize(stream); }
  /// @}

  /// @{
  /// These copy on `stream()`, or another. With pageable memory they have no deadline, so
  /// synchronize first.
  void copy_rows(RowCopy const& rows) const { copy_rows_(rows, stream_); }
  void copy_rows(RowCopy const& rows, NativeStream stream) const { copy_rows_(rows, stream); }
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

  /// Collective. `Group::all_gather`, in bytes. It checks no argument.
  void all_gather(void const* in, void* out, std::size_t bytes, std::string_view label,
                  NativeStream stream) const {
    transport_->all_gather({.operation = detail::Operation::all_gather,
                            .count = static_cast<Index>(bytes),
                            .label = detail::Call::make_label(label)},
                           {in, bytes}, out, stream);
  }

  /// One end's view of a message of bytes. An empty message is left out.
  struct Parcel {
    int peer = 0;           ///< Another rank of the group.
    std::size_t bytes = 0;  ///< The peer's matching message has as many.
  };

  /// `Group::exchange`, in bytes. It checks no argument.
  void exchange(Parcel sent, void const* out, Parcel received, void* in, std::string_view label,
                NativeStream stream) const {
    transport_->exchange(calls_for(sent, received, label), {out, sent.bytes}, {in, received.bytes},
                         stream);
  }

  /// The same, where `pack` writes and `unpack` reads the shared memory that the messages pass
  /// through. Each is called with the place and the number of the next bytes, which is a multiple
  /// of 8 but for the last.
  /// @pre shares_memory()
  void exchange_in_place(Parcel sent, Callback<void(std::byte*, std::size_t)> pack, Parcel received,
                         Callback<void(std::byte*, std::size_t)> unpack,
                         std::string_view label) const {
    transport_->peer_memory()->exchange_in_place(calls_for(sent, received, label), pack, unpack);
  }

 private:
  static detail::PairedCalls calls_for(Parcel sent, Parcel received, std::string_view label) {
    auto const half = [&](detail::Operation operation, Parcel parcel) {
      return detail::Call{.operation = operation,
                          .peer = parcel.bytes > 0 ? parcel.peer : detail::PairedCalls::nobody,
                          .count = static_cast<Index>(parcel.bytes),
                          .label = detail::Call::make_label(label)};
    };
    return {half(detail::Operation::send, sent), half(detail::Operation::receive, received)};
  }

  std::shared_ptr<void const> owner_;
  detail::Transport* transport_;
  NativeStream stream_;
  NativeStream home_;
  Memory memory_;
  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<Allocator> host_allocator_;
  void (*copy_rows_)(RowCopy const&, NativeStream);
  bool (*is_on_device_)(void const*) = nullptr;
};

}  // namespace shardlib
