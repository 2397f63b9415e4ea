#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <unordered_map>

#include "cuda_double/launch.hpp"

namespace cuda_double {

/// Finds the accesses of one kernel that a GPU might make in another order than the double does.
class Races {
 public:
  void add(std::uintptr_t address, std::size_t bytes, bool is_write) {
    bool races = false;
    for (std::uintptr_t byte = address; byte < address + bytes; ++byte) {
      auto& [writer, readers] = pages_[byte / page_bytes][byte % page_bytes];
      races = races || writer.is_unordered() || (is_write && readers.is_unordered());
      (is_write ? writer : readers).add_running();
    }
    if (races) ++count_;
  }

  [[nodiscard]] std::int64_t count() const { return count_; }

 private:
  /// The threads that have last touched a byte.
  struct Users {
    static constexpr std::int64_t none = -1;
    static constexpr std::int64_t several = -2;

    std::int64_t group = none;
    int lane = 0;
    int syncs = 0;

    [[nodiscard]] bool is_unordered() const {
      if (group != running.group) return group != none;
      bool const is_one_thread =
          running.lanes == 1 || (lane == running.lane && lane != Running::all_lanes);
      return syncs == running.syncs && !is_one_thread;
    }

    void add_running() {
      lane = is_unordered() ? Running::all_lanes : running.lane;
      group = group == none || group == running.group ? running.group : several;
      syncs = running.syncs;
    }
  };

  struct Byte {
    Users writer;
    Users readers;
  };

  static constexpr std::size_t page_bytes = 128;

  std::unordered_map<std::uintptr_t, std::array<Byte, page_bytes>> pages_;
  std::int64_t count_ = 0;
};

}  // namespace cuda_double
