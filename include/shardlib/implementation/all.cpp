// The whole library for CPUs as one file, for builds that find it with pkg-config.

#include <shardlib/implementation.hpp>
