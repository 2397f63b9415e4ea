#pragma once

#include <shardlib/interop/c/groups.hpp>

#include <cstring>
#include <memory>
#include <string_view>

namespace shardlib::detail::c {

/// Zeroed bytes of one rank, in the group's memory or in the host's.
class Zeros {
 public:
  /// Collective, so that every rank hears of one that lacks the memory. The bytes are ready for any
  /// stream.
  Zeros(Group<Place> const& group, std::size_t bytes, Memory memory, std::string_view name)
      : group_{group} {
    bool const is_offloaded = memory != Place::memory;
    group.require_memory(name, is_offloaded ? 0 : bytes);
    group.host().together(name, [&] {
      if (bytes == 0) return;
      if (is_offloaded) {
        memory_ = AnyGroup{group}.allocate_on_host(bytes);
        std::memset(data(), 0, bytes);
      } else {
        memory_ = AnyGroup{group}.allocate_local(bytes);
        Place::zero(data(), bytes, group.stream());
      }
    });
    group.synchronize(group.stream());
  }

  [[nodiscard]] void* data() const { return memory_.get(); }

 private:
  /// The memory is freed on this group's stream.
  Group<Place> group_;
  std::shared_ptr<void> memory_;
};

}  // namespace shardlib::detail::c
