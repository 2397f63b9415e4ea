#pragma once

#include <cstdint>

namespace shardlib {

/// Which way a model is being run.
enum class Pass : std::uint8_t { forward, backward };

}  // namespace shardlib
