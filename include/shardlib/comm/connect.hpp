#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/comm/launcher.hpp>
#include <shardlib/comm/start_up/messages.hpp>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

// The target shardlib::mpi defines SHARDLIB_WITH_MPI. What depends on that is in a namespace named
// for it, so a program whose files differ never links the wrong one.
#ifdef SHARDLIB_WITH_MPI
#include <shardlib/comm/mpi.hpp>
#define SHARDLIB_MPI_NAMESPACE with_mpi
#else
#define SHARDLIB_MPI_NAMESPACE without_mpi
#endif

namespace shardlib {

/// Every rank gives the same options.
struct ConnectOptions {
  /// How long a rank waits for another, at the start and in every call, before the job ends.
  std::chrono::milliseconds timeout = std::chrono::minutes{10};
  /// Use MPI even between the ranks of one host.
  bool force_mpi = false;
  /// Over MPI, compare every call across ranks. Over shared memory that is always done.
  bool check_calls = false;
  /// Supplies the memory that only one rank uses, if set. What ranks read of each other's is
  /// always shared memory. Over MPI it is not used, because a timeout must leak buffers.
  std::shared_ptr<Allocator> allocator{};
};

namespace detail {

/// What start-up gives a rank.
struct Arrival {
  /// There is no group if the ranks span hosts and have no MPI.
  std::optional<Group<>> group;
  Welcome welcome;
};

/// Collective. `make_secret()` runs on rank 0, and only if the ranks span hosts.
Arrival arrive_at_store(Launcher const& launcher, ConnectOptions const& options,
                        Callback<std::string()> make_secret);

inline namespace SHARDLIB_MPI_NAMESPACE {

#ifdef SHARDLIB_WITH_MPI
inline constexpr bool has_mpi = true;

inline Arrival arrive_by_mpi(Launcher const& launcher, ConnectOptions const& options) {
  auto const world = mpi_world({.timeout = options.timeout,
                                .check_calls = options.check_calls,
                                .shared_memory_subgroups = !options.force_mpi});
  if (launcher.kind != LauncherKind::none && world->size() != launcher.size) {
    throw UsageError("the launcher started ", launcher.size, " ranks, but MPI found ",
                     world->size(),
                     ". Use the mpirun of the MPI that this program links, or srun --mpi=pmix.");
  }
  std::vector<std::uint64_t> const hosts = hosts_of(host_of(*world));
  auto const own = hosts.begin() + world->rank();
  Welcome const welcome{std::ranges::count(hosts, *own) == world->size(),
                        static_cast<int>(std::count(hosts.begin(), own, *own)),
                        {}};
  if (options.force_mpi || !welcome.is_one_host) return {group_over(world), welcome};
  return {group_on_host(world->on_shared_memory(), options.allocator), welcome};
}
#else
inline constexpr bool has_mpi = false;

[[noreturn]] inline Arrival arrive_by_mpi(Launcher const& /*launcher*/,
                                          ConnectOptions const& /*options*/) {
  throw UsageError("this program was built without MPI. Install it, and link shardlib::mpi.");
}
#endif

/// Collective. Meets the other ranks through MPI where that is wanted, and else at a store.
inline Arrival arrive(Launcher const& launcher, ConnectOptions const& options,
                      Callback<std::string()> make_secret) {
  require_timeout(options.timeout);
  if (options.force_mpi && has_mpi && launcher.size > 1 && !launcher.offers_mpi) {
    throw UsageError(
        "MPI cannot find the ranks of this launcher. Use mpirun or srun --mpi=pmix, or "
        "do not force MPI.");
  }
  bool const by_mpi = options.force_mpi || (has_mpi && launcher.kind == LauncherKind::mpirun);
  return by_mpi ? arrive_by_mpi(launcher, options)
                : arrive_at_store(launcher, options, make_secret);
}

}  // namespace SHARDLIB_MPI_NAMESPACE
}  // namespace detail

inline namespace SHARDLIB_MPI_NAMESPACE {

/// Collective. The CPU ranks that torchrun, mpirun or srun has started, or this process alone.
/// Ranks on one host use shared memory, and ranks on several use MPI. See `find_launcher`.
/// @throws UsageError if the ranks span hosts and cannot use MPI.
/// @throws TimeoutError that names the ranks which never arrived.
inline Group<> connect(ConnectOptions const& options = {}) {
  Launcher const launcher = find_launcher();
  detail::Arrival arrival = detail::arrive(launcher, options, [] { return std::string{}; });
  if (!arrival.group && detail::has_mpi && launcher.offers_mpi) {
    arrival = detail::arrive_by_mpi(launcher, options);
  }
  if (arrival.group) return *arrival.group;
  throw UsageError("the ranks are on several hosts, and CPU ranks need MPI for that. ",
                   detail::has_mpi ? "Start" : "Link shardlib::mpi, and start",
                   " them with mpirun or srun --mpi=pmix.");
}

/// The same, around `body(Group<>&)`. Over shared memory, what it throws is also thrown on the
/// other ranks, which otherwise learn only that this one failed.
template <class Body>
void connect(ConnectOptions const& options, Body const& body) {
  Group<> world = connect(options);
  try {
    body(world);
  } catch (...) {
    detail::announce_current_failure(world);
    throw;
  }
}

}  // namespace SHARDLIB_MPI_NAMESPACE
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/connect.ipp>
#endif
