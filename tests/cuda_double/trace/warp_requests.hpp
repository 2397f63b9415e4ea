#pragma once

#include <algorithm>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <map>
#include <tuple>
#include <utility>

#include "cuda_double/addresses.hpp"
#include "cuda_double/launch.hpp"

namespace cuda_double {

/// Gathers the accesses of one kernel into the requests that its warps would make.
class WarpRequests {
 public:
  void add(void const* instruction, std::uintptr_t address, std::size_t bytes) {
    std::int64_t const thread = running.group * running.lanes + std::max(running.lane, 0);
    while (bytes > 0) {
      int const turn = turns_[{thread, instruction}]++;
      std::size_t const offset = address % line_bytes;
      std::size_t const length = std::min({bytes, widest_access, line_bytes - offset});
      used_[{thread / warp_size, instruction, turn, address / line_bytes}] |=
          ~Line{} >> (line_bytes - length) << offset;
      address += length;
      bytes -= length;
    }
  }

  void add_to(Traffic& traffic) const {
    std::map<std::pair<void const*, std::uintptr_t>, Line> scattered;
    for (auto const& [request, used] : used_) {
      if (2 * used.count() >= line_bytes) {
        traffic.coalesced_bytes += static_cast<std::int64_t>(used.count());
      } else {
        scattered[{std::get<1>(request), std::get<3>(request)}] |= used;
      }
    }
    for (auto const& [line, used] : scattered)
      traffic.scattered_bytes += static_cast<std::int64_t>(used.count());
  }

 private:
  static constexpr std::int64_t warp_size = 32;
  static constexpr std::size_t line_bytes = 128;
  /// A GPU thread copies a larger object in several accesses.
  static constexpr std::size_t widest_access = 16;

  using Line = std::bitset<line_bytes>;

  /// How often each thread has come to each instruction.
  std::map<std::pair<std::int64_t, void const*>, int> turns_;
  /// By warp, instruction, turn and line.
  std::map<std::tuple<std::int64_t, void const*, int, std::uintptr_t>, Line> used_;
};

}  // namespace cuda_double
