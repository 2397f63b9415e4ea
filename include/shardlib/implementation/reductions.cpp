// The reduction algorithms, with their kernels for CPUs.

#include <shardlib/comm/native.ipp>
#include <shardlib/comm/ordered.ipp>
#include <shardlib/comm/reduction.ipp>
#include <shardlib/device/cpu.hpp>
#include <shardlib/implementation/placed.hpp>

SHARDLIB_INSTANTIATE_REDUCTIONS(Cpu)
