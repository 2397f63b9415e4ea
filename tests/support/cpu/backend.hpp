#pragma once

#include <shardlib/device/cpu.hpp>

namespace test {
using Place = sl::Cpu;
}
