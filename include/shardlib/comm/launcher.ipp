#pragma once

#include <shardlib/comm/launcher.hpp>
#include <shardlib/core/hash.hpp>

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

namespace shardlib {

namespace detail {

/// The first host of a list such as "node[07-09,12],login".
inline std::string first_slurm_host(std::string_view list) {
  std::string host;
  while (!list.empty() && list.front() != ',') {
    if (list.front() != '[') {
      host += list.front();
      list.remove_prefix(1);
    } else if (auto const close = list.find(']'); close != std::string_view::npos) {
      host += list.substr(1, list.find_first_of(",-]") - 1);
      list.remove_prefix(close + 1);
    } else {
      return {};
    }
  }
  return host;
}

SHARDLIB_BODY std::optional<int> slurm_tasks_on(std::string_view list, int node) {
  auto const take_number = [&]() -> std::optional<int> {
    int number = 0;
    auto const [end, error] = std::from_chars(list.data(), list.data() + list.size(), number);
    list.remove_prefix(static_cast<std::size_t>(end - list.data()));
    return error == std::errc{} && number > 0 ? std::optional{number} : std::nullopt;
  };
  auto const take = [&](std::string_view text) {
    bool const found = list.starts_with(text);
    if (found) list.remove_prefix(text.size());
    return found;
  };
  do {
    std::optional<int> const tasks = take_number();
    std::optional<int> repeats = 1;
    if (take("(x")) {
      repeats = take_number();
      if (!take(")")) return std::nullopt;
    }
    if (!tasks || !repeats) return std::nullopt;
    if (node < *repeats) return tasks;
    node -= *repeats;
  } while (take(","));
  return std::nullopt;
}

/// Launchers nest, so the innermost that there can be is tried first, and gives every value.
class LauncherReader {
 public:
  explicit LauncherReader(Variables variables) : variables_{variables} {}

  [[nodiscard]] Launcher read() const {
    if (has("RANK")) return torchrun();
    Launcher const found = outer();
    // Batch scripts often export WORLD_SIZE, and leave the rank to their launcher.
    if (!has("WORLD_SIZE") || number("WORLD_SIZE", 1, max_ranks) == found.size) return found;
    throw UsageError("WORLD_SIZE is ", number("WORLD_SIZE", 1, max_ranks), ", but RANK is not set",
                     found.kind == LauncherKind::none
                         ? ""
                         : concat(" and the launcher started ", found.size, " ranks"),
                     ". Set both, or neither.");
  }

 private:
  static constexpr int max_ranks = 1 << 20;

  struct Names {
    char const* rank;
    char const* size;
    char const* local_rank;
    char const* local_size;
  };

  [[nodiscard]] std::string text(char const* name) const {
    char const* const value = variables_(name);
    return value == nullptr ? "" : value;
  }

  [[nodiscard]] bool has(char const* name) const { return !text(name).empty(); }

  [[nodiscard]] int number(char const* name, int low, int high, std::string_view why = {}) const {
    std::string const all = text(name);
    std::string_view digits = all;
    digits = digits.substr(0, digits.find_last_not_of(" \t\r\n") + 1);
    digits.remove_prefix(std::min(digits.find_first_not_of(" \t"), digits.size()));
    int value = 0;
    auto const [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error == std::errc{} && end == digits.data() + digits.size() && value >= low &&
        value <= high) {
      return value;
    }
    throw UsageError(name, " is ", has(name) ? quote(all.substr(0, 80)) : "not set", why,
                     ". Set it to a whole number from ", low, " to ", high, '.');
  }

  [[nodiscard]] Launcher ranks(LauncherKind kind, Names const& names) const {
    auto const beside = [&](char const* name) {
      return concat(", and ", name, " is ", quote(text(name).substr(0, 80)));
    };
    Launcher found{kind};
    found.size = number(names.size, 1, max_ranks, beside(names.rank));
    found.rank = number(names.rank, 0, found.size - 1, beside(names.size));
    bool const has_local_size = names.local_size != nullptr && has(names.local_size);
    if (has_local_size)
      found.local_size = number(names.local_size, 1, found.size, beside(names.size));
    if (has(names.local_rank)) {
      found.local_rank = number(names.local_rank, 0, found.local_size.value_or(found.size) - 1,
                                beside(has_local_size ? names.local_size : names.size));
    }
    found.address = text("MASTER_ADDR");
    // One rank meets nobody, so torchrun's port of 0 is no fault there.
    if (has("MASTER_PORT") && found.size > 1) found.port = number("MASTER_PORT", 1, 65535);
    return found;
  }

  /// A script often copies RANK and WORLD_SIZE from its MPI launcher, for torch.distributed.
  [[nodiscard]] bool mirrors_mpi(Launcher const& found) const {
    auto const are_in = [&](char const* rank, char const* size) {
      return text(rank) == concat(found.rank) && text(size) == concat(found.size);
    };
    return are_in("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE") ||
           are_in("PMI_RANK", "PMI_SIZE") || are_in("PMIX_RANK", "SLURM_STEP_NUM_TASKS");
  }

  /// Below the ports that Linux gives to outgoing connections.
  [[nodiscard]] static int port_of(std::string const& job) {
    return 20000 + static_cast<int>(hash_text(job) % 12000);
  }

  [[nodiscard]] Launcher torchrun() const {
    Launcher found =
        ranks(LauncherKind::torchrun, {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"});
    found.job = text("TORCHELASTIC_RUN_ID");
    found.has_store = text("TORCHELASTIC_USE_AGENT_STORE") == "True";
    found.offers_mpi = found.job.empty() && mirrors_mpi(found);
    if (found.job.empty() && under_mpirun() && mpirun().size > found.size) {
      throw UsageError("WORLD_SIZE is ", found.size, ", but mpirun started ", mpirun().size,
                       " ranks. Unset RANK and WORLD_SIZE.");
    }
    if (found.size > 1 && (found.address.empty() || found.port == 0)) {
      throw UsageError(
          "WORLD_SIZE is ", found.size, ", but ", found.port == 0 ? "MASTER_PORT" : "MASTER_ADDR",
          " is not set. Give every rank the address of rank 0, and a free port there.");
    }
    return found;
  }

  /// Hydra, the mpirun of MPICH, is not told by PMI_RANK, because srun sets that too.
  [[nodiscard]] bool under_mpirun() const {
    return has("OMPI_COMM_WORLD_RANK") || has("MPI_LOCALRANKID");
  }

  [[nodiscard]] Launcher mpirun() const {
    constexpr Names open_mpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                             "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};
    constexpr Names hydra{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
    Launcher found = ranks(LauncherKind::mpirun, has(open_mpi.rank) ? open_mpi : hydra);
    found.job = text("PMIX_NAMESPACE");
    found.offers_mpi = true;
    // The ranks of one host can then meet in a program that was built without MPI.
    if (found.local_size == found.size && !found.job.empty()) {
      if (found.address.empty()) found.address = "127.0.0.1";
      if (found.port == 0) found.port = port_of(found.job);
    }
    return found;
  }

  /// A batch script and an interactive shell have SLURM_PROCID too, but are no step of tasks.
  [[nodiscard]] bool in_slurm_step() const {
    constexpr std::size_t digits_of_special_steps = 10;
    return has("SLURM_PROCID") && text("SLURM_STEP_ID").size() < digits_of_special_steps &&
           (has("SLURM_STEP_NUM_TASKS") || has("SLURM_STEP_ID"));
  }

  [[nodiscard]] Launcher srun() const {
    char const* const size = has("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
    Launcher found = ranks(LauncherKind::srun, {"SLURM_PROCID", size, "SLURM_LOCALID", nullptr});
    if (std::string const tasks = text("SLURM_STEP_TASKS_PER_NODE"); !tasks.empty()) {
      int const node = has("SLURM_NODEID") ? number("SLURM_NODEID", 0, found.size - 1) : 0;
      found.local_size = slurm_tasks_on(tasks, node);
      if (!found.local_size || *found.local_size > found.size ||
          *found.local_size <= found.local_rank.value_or(0)) {
        throw UsageError("SLURM_STEP_TASKS_PER_NODE is ", quote(tasks.substr(0, 80)),
                         ", which has no place for local task ", found.local_rank.value_or(0),
                         " of node ", node, " among ", found.size,
                         " tasks. Let srun set these variables.");
      }
    }
    found.job = text("SLURM_JOB_ID") + '.' + text("SLURM_STEP_ID");
    found.offers_mpi = has("PMIX_RANK") || has("PMI_RANK");
    if (found.address.empty()) found.address = first_slurm_host(text("SLURM_STEP_NODELIST"));
    if (found.port == 0) found.port = port_of(found.job);
    if (found.size > 1 && found.address.empty()) {
      throw UsageError("SLURM_STEP_NODELIST names no host. Set MASTER_ADDR to that of rank 0.");
    }
    return found;
  }

  /// `srun --pty` gives one task a terminal, and a shell there runs each command in a process group
  /// of its own.
  [[nodiscard]] bool in_slurm_shell() const {
    return has("SLURM_PTY_PORT") && text("SLURM_PROCID") == "0" &&
           text("SLURM_TASK_PID") != concat(::getpgrp()) &&
           text("SLURM_TASK_PID") != concat(::getpid());
  }

  /// The launcher that is neither torchrun nor its variables set by hand.
  [[nodiscard]] Launcher outer() const {
    if (under_mpirun()) return mpirun();
    if (in_slurm_shell()) return {};
    if (in_slurm_step()) return srun();
    // The shell of salloc is a step too, with a PMI rank that nobody else shares.
    if (has("SLURM_PROCID") && has("SLURM_STEP_ID")) return {};
    if (has("PMI_RANK")) return mpirun();
    require_no_other_launcher();
    return {};
  }

  void require_no_other_launcher() const {
    if (text("FLUX_JOB_SIZE") == "1") return;
    for (char const* const name : {"PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK", "ALPS_APP_PE",
                                   "JSM_NAMESPACE_RANK", "MV2_COMM_WORLD_RANK", "PMI_ID"}) {
      if (!has(name)) continue;
      throw UsageError(
          name,
          " is set, so a launcher that shardlib cannot read started this process. Set RANK, "
          "WORLD_SIZE, MASTER_ADDR and MASTER_PORT from its variables, or RANK=0 and WORLD_SIZE=1 "
          "to run alone.");
    }
  }

  Variables variables_;
};

SHARDLIB_BODY Launcher read_launcher(Variables variables) {
  return LauncherReader{variables}.read();
}

}  // namespace detail

SHARDLIB_BODY Launcher find_launcher() {
  auto const variable = [](char const* name) -> char const* { return std::getenv(name); };
  return detail::read_launcher(variable);
}

}  // namespace shardlib
