#pragma once

#include <shardlib/embedding/plan.hpp>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace shardlib {

/// The speeds that the planner assumes, in GiB a second.
struct Bandwidths {
  double device_memory = 897;   ///< Within a GPU's own memory.
  double host_memory = 51;      ///< Within the host's memory.
  double within_host = 600;     ///< Between two ranks of one host.
  double between_hosts = 12.5;  ///< Between ranks of different hosts.
  double host_to_device = 32;   ///< Between a GPU and a home in the host's memory.
  double disk = 1;              ///< Between a CPU rank and a home in a file.
};

/// The machines and the batches to plan for. Given a group, `plan_tables` fills in what it can.
struct PlannerOptions {
  int ranks = 1;  ///< The ranks of all hosts, a multiple of `ranks_per_host`.
  /// A host has this many consecutive ranks. By default, one host has them all.
  std::optional<int> ranks_per_host{};
  /// @{
  /// Samples in one rank's micro-batch, and the micro-batches that it runs in a step.
  Index micro_batch = 512;
  Index accumulation = 1;
  /// @}
  /// Whether tables are in a GPU's memory, or in the host's.
  bool on_gpu = false;
  /// How much of that memory one rank has. By default 32 GiB of a GPU's, or 128 GiB of the host's.
  std::optional<std::uint64_t> memory_bytes{};
  /// The fraction of that memory which is left for activations and the like.
  double reservation = 0.15;
  /// What the dense model takes on one rank: `fsdp.memory().total()` plus
  /// `optimizer.state_bytes()`. A `maybe_shard` that is given the model adds that itself.
  std::uint64_t dense_bytes = 0;
  /// @{
  /// How looked-up rows travel, and how their gradients do. Both are copied into the plan.
  RowCodec forward{};
  RowCodec backward{};
  /// @}
  Bandwidths bandwidths{};  ///< They decide which plan is fastest, and never which fits.
  /// How much of the host's memory one rank on a GPU has, by default 128 GiB. Tables that do not
  /// fit the GPU get their homes there, but for the `reservation` and the `offloaded_bytes`.
  std::optional<std::uint64_t> host_memory_bytes{};
  /// What an offloaded dense model takes of that.
  std::uint64_t offloaded_bytes = 0;
  /// How much disk one rank on a CPU has for the files of tables that do not fit its memory. By
  /// default none, or its share of what is free if there is a group and a folder.
  std::optional<std::uint64_t> disk_bytes{};
};

namespace detail {

/// For messages: " beside a dense model of 5 MB a rank", or nothing if there is none.
std::string describe_dense(PlannerOptions const& options);

/// Bytes in a rank's own memory, and in the homes behind it.
struct TableRoom {
  double memory = 0;
  double home = 0;

  [[nodiscard]] bool holds(TableRoom const& other) const {
    return memory >= other.memory && home >= other.home;
  }
};

/// The memory and the time that one block of a table, or one replica, takes on its rank.
struct BlockLoad {
  double table_bytes = 0;
  double lookup_bytes = 0;
  double home_bytes = 0;
  double cost_ms = 0;
  /// The part of `lookup_bytes` that a rank needs only for the block that has most of it.
  double shared_bytes = 0;

  [[nodiscard]] double bytes() const { return table_bytes + lookup_bytes; }
  [[nodiscard]] TableRoom room() const { return {bytes(), home_bytes}; }

  void add(BlockLoad const& other, double times = 1) {
    table_bytes += times * other.table_bytes;
    lookup_bytes += times * other.lookup_bytes;
    home_bytes += times * other.home_bytes;
    cost_ms += times * other.cost_ms;
  }

  /// `add`, but with what the two share counted once. That cannot be taken back.
  void join(BlockLoad const& other) {
    add(other);
    lookup_bytes -= std::min(shared_bytes, other.shared_bytes);
    shared_bytes = std::max(shared_bytes, other.shared_bytes);
  }
};

/// One block of a table whose rows are cut in `row_blocks`.
struct PlannedBlock {
  TableSharding sharding;
  Index rows;
  Index width;
  Index row_blocks;
  TableHome home = TableHome::memory;
  Index cache_rows = 0;
};

/// Times follow TorchRec's model, but for what a CPU does otherwise. Bytes follow this library's
/// buffers, for bags that are as long as the constraints say and ids that are spread evenly.
class CostModel {
 public:
  explicit CostModel(PlannerOptions const& options);

  [[nodiscard]] PlannerOptions const& options() const { return options_; }
  [[nodiscard]] int ranks_per_host() const {
    return options_.ranks_per_host.value_or(options_.ranks);
  }

  /// The home of the tables that are not in memory, and for messages what it is made of.
  /// @{
  [[nodiscard]] TableHome outer_home() const {
    return options_.on_gpu ? TableHome::host : TableHome::file;
  }
  [[nodiscard]] char const* outer_medium() const {
    return options_.on_gpu ? "host memory" : "disk";
  }
  /// @}

  /// The bytes that one rank has for tables and lookups. Those in memory may be negative.
  [[nodiscard]] TableRoom capacity() const;

  [[nodiscard]] BlockLoad load_of(Table const& table, PlannedBlock const& block) const;
  /// The rows that a step makes a block's cache hold, however small the plan makes it.
  [[nodiscard]] Index least_cache(Table const& table, PlannedBlock const& block) const;

  /// The bytes that a table's lookups take on every rank, wherever its blocks are. Each request
  /// goes to `copies` ranks.
  [[nodiscard]] double sender_bytes(Table const& table, Index row_blocks, Index copies,
                                    bool is_replicated) const;

 private:
  /// Buffers grow to a sixteenth more than they are asked for.
  static constexpr double slack = 17.0 / 16;

  /// One rank's micro-batch, over all of a table's features. See Note [Routing].
  struct Traffic {
    double bags;
    double ids;
    double outputs;
    /// The most ids of one feature that must be sorted.
    double longest_sort;
    /// These count the requests to all blocks of rows, once.
    double asked_ids;
    double request_bytes;
    double answers;
  };

  [[nodiscard]] Traffic traffic_of(Table const& table, Index row_blocks) const;
  /// The ids that reach a block in a step.
  [[nodiscard]] double step_ids(Table const& table, PlannedBlock const& block) const;
  [[nodiscard]] double lookup_bytes(Table const& table, PlannedBlock const& block) const;

  /// The bytes of a row in the wider of the two codecs, since one buffer serves both directions.
  [[nodiscard]] double wire_bytes(Index width) const;
  [[nodiscard]] double milliseconds(Table const& table, PlannedBlock const& block) const;

  PlannerOptions options_;
};

}  // namespace detail

/// What each rank will hold and spend under a plan. The plan's ranks and codecs count, not the
/// options'.
std::vector<RankLoad> estimate_loads(Tables const& tables, EmbeddingPlan const& plan,
                                     PlannerOptions options);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/cost_model.ipp>
#endif
