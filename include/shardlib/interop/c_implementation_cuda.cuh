#pragma once

/// @file
/// Defines the functions of c.h for GPUs, over NCCL. Include it in one CUDA file of a program, in
/// place of c_implementation.hpp.

// Chooses the placement of the C interface.
#define SHARDLIB_C_ON_CUDA
#include <shardlib/interop/c_implementation.hpp>
