#pragma once

#include <shardlib/device/cpu.hpp>

namespace test {
using Place = sl::Cpu;
/// Where offloaded state lives.
using Host = sl::Cpu;
}  // namespace test
