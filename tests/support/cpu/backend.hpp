#pragma once

#include <shardlib/device/cpu.hpp>

// The C interface is built for one placement.
#define TEST_C_IMPLEMENTATION <shardlib/interop/c_implementation.hpp>

namespace test {
using Place = sl::Cpu;
/// Where offloaded state lives.
using Host = sl::Cpu;
inline Place::StreamRef default_stream() { return {}; }

}  // namespace test
