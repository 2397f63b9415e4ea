#pragma once

/// @file
/// Defines the functions of c.h for CPUs. Include it in one C++ file of a program.

#include <shardlib/interop/c/checkpoints.hpp>
#include <shardlib/interop/c/collectives.hpp>

namespace shardlib {

/// For a program in both languages: a C handle on a group, which the caller destroys. It can be
/// called only in the file that includes the implementation.
inline shardlib_group to_c(Group<detail::c::Place> const& group) {
  return detail::c::handle_on(group);
}

}  // namespace shardlib
