#pragma once

/// @file
/// The whole library for CPUs, in the compiled mode. Include it in exactly one file of a program
/// whose files all define `SHARDLIB_COMPILED`. Linking `shardlib::compiled` does both.

#ifndef SHARDLIB_COMPILED
#error \
    "shardlib: compile every file of the program with -DSHARDLIB_COMPILED, or leave this header out"
#endif

#include <shardlib/implementation/checkpoint.cpp>
#include <shardlib/implementation/checkpoint_files.cpp>
#include <shardlib/implementation/comm.cpp>
#include <shardlib/implementation/core.cpp>
#include <shardlib/implementation/embedding.cpp>
#include <shardlib/implementation/fsdp.cpp>
#include <shardlib/implementation/interop.cpp>
#include <shardlib/implementation/json.cpp>
#include <shardlib/implementation/optim.cpp>
#include <shardlib/implementation/parallel.cpp>
#include <shardlib/implementation/planner.cpp>
#include <shardlib/implementation/reductions.cpp>
#include <shardlib/implementation/row_rules.cpp>
#include <shardlib/implementation/tensor.cpp>
#include <shardlib/implementation/train.cpp>
#include <shardlib/implementation/transfer.cpp>

#ifdef SHARDLIB_WITH_MPI
#include <shardlib/implementation/mpi.cpp>
#endif
