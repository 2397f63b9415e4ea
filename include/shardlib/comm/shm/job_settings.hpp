#pragma once

#include <chrono>
#include <cstddef>

namespace shardlib::detail {

struct JobSettings {
  int ranks;
  std::chrono::milliseconds timeout;
  bool zero_copy;
  std::size_t chunk_bytes;
};

}  // namespace shardlib::detail
