#pragma once

/// @file
/// Defines the functions of c.h for CPUs. Include it in one C++ file of a program.

#include <shardlib/interop/c/activations.hpp>
#include <shardlib/interop/c/checkpoints.hpp>
#include <shardlib/interop/c/collectives.hpp>
#include <shardlib/interop/c/files.hpp>
#include <shardlib/interop/c/fsdp.hpp>
#include <shardlib/interop/c/meshes.hpp>
#include <shardlib/interop/c/outside_tables.hpp>
#include <shardlib/interop/c/outside_updates.hpp>
#include <shardlib/interop/c/transfers.hpp>

#include <type_traits>

namespace shardlib {

/// For a program in both languages: a C handle on a group, which the caller destroys. It can be
/// called only in the file that includes the implementation.
template <class Place>
shardlib_group to_c(Group<Place> const& group) {
  static_assert(std::is_same_v<Place, detail::c::Place>,
                "shardlib: the C interface serves one placement; include c_implementation.hpp for "
                "Cpu, or c_implementation_cuda.cuh for Cuda");
  return detail::c::handle_on(group);
}

}  // namespace shardlib
