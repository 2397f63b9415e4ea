#pragma once

#include <shardlib/comm/group.hpp>

#include <cstddef>
#include <memory>

namespace shardlib::detail {

/// The group's own memory, which calls on any streams use in turn.
template <class Place>
class Workspace {
 public:
  /// Collective, with the same size on every rank. It only grows, and then loses what it held.
  void reserve(Group<Place> const& group, std::size_t bytes) {
    if (bytes <= this->bytes()) return;
    held_.reset();
    held_ = std::make_unique<Held>(group, bytes);
  }

  /// Calls `queue(memory)`, whose work on `stream` then follows that of all earlier calls.
  /// @pre Some bytes have been reserved.
  void use(StreamRef<Place> stream, Callback<void(std::byte*)> queue) {
    held_->last_use.order(stream);
    try {
      queue(held_->memory.data());
    } catch (...) {
      held_->last_use.try_record(stream);
      throw;
    }
    held_->last_use.record(stream);
  }

  [[nodiscard]] std::size_t bytes() const { return held_ ? held_->memory.bytes() : 0; }

 private:
  struct Held {
    Held(Group<Place> const& group, std::size_t bytes)
        : owner{group},
          memory{group.template allocate<std::byte>(static_cast<Index>(bytes))},
          last_use{group.stream()} {}

    Group<Place> owner;
    Buffer<std::byte, Place> memory;
    LastUse<Place> last_use;
  };

  std::unique_ptr<Held> held_;
};

}  // namespace shardlib::detail
