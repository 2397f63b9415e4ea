#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/core/error.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardlib {

/// What started this process. `none` means that it runs alone.
enum class LauncherKind : std::uint8_t {
  none,
  /// torchrun, or its variables set by hand.
  torchrun,
  /// Open MPI's, or any that sets `PMI_RANK`, such as MPICH's, Intel's, HPE's or Flux.
  mpirun,
  srun,
};

/// What the launcher's variables say of this process.
struct Launcher {
  LauncherKind kind = LauncherKind::none;  ///< The innermost, where launchers nest.
  /// @{
  /// This process's number from 0, and how many the job has on all hosts.
  int rank = 0;
  int size = 1;
  /// @}
  /// @{
  /// The same within this host, if the launcher says.
  std::optional<int> local_rank{};
  std::optional<int> local_size{};
  /// @}
  /// Tells this job from others. It may be empty.
  std::string job{};
  /// Where ranks meet, if there is such a place.
  std::string address{};
  int port = 0;  ///< At that address, or 0 if none is known.
  /// Whether torchrun already serves that port.
  bool has_store = false;
  /// Whether `MPI_Init` would find the other ranks.
  bool offers_mpi = false;
};

namespace detail {

/// Gives a variable's value, or null.
using Variables = Callback<char const*(char const*)>;

/// The count of tasks on a node, from a Slurm list such as "2(x3),1".
std::optional<int> slurm_tasks_on(std::string_view list, int node);

/// `find_launcher`, on these variables in place of the environment.
Launcher read_launcher(Variables variables);

}  // namespace detail

/// Reads the variables of torchrun, else of mpirun, else of srun. With none, the process
/// is rank 0 of 1. It does not communicate.
/// @throws UsageError that names a variable which is missing, malformed or at odds with another.
Launcher find_launcher();

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/launcher.ipp>
#endif
