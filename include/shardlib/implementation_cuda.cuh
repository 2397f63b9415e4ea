#pragma once

/// @file
/// What GPUs need beside implementation.hpp, in the compiled mode. Include it in exactly one file
/// that nvcc compiles, and link NCCL.

#ifndef SHARDLIB_COMPILED
#error \
    "shardlib: compile every file of the program with -DSHARDLIB_COMPILED, or leave this header out"
#endif

#include <shardlib/implementation/cuda.cpp>
#include <shardlib/implementation/cuda_device.cpp>
#include <shardlib/implementation/kernels.cu>
#include <shardlib/implementation/nccl.cpp>
