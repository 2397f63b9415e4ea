#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/tensor/shard.hpp>

#include <array>
#include <functional>
#include <span>
#include <string_view>

namespace shardlib {

/// The engine computes and writes gradients in `ParamType`, and they are reduced in `ReduceType`.
/// Masters and gradient shards are fp32. `AlgorithmType` is `Ordered`, `Native`, or void for the
/// placement's default.
template <class ParamType, class ReduceType = float, class AlgorithmType = void>
struct MixedPrecision {
  static_assert(TrainingFloat<ParamType> && TrainingFloat<ReduceType>,
                "shardlib: the parameter and reduce dtypes must each be float, bf16 or fp16");
  using Param = ParamType;
  using Reduce = ReduceType;
  using Algorithm = AlgorithmType;
};

using FullPrecision = MixedPrecision<float>;

enum class Strategy : std::uint8_t {
  /// Everything is sharded, and a gathered unit's buffer soon serves another.
  full_shard,
  /// The same, but each unit stays gathered until the weights change.
  shard_grad_op,
  /// Every rank holds everything, and gradients are all-reduced.
  no_shard,
};

constexpr std::string_view to_string(Strategy strategy) {
  constexpr std::array names{"full_shard", "shard_grad_op", "no_shard"};
  return names.at(static_cast<std::size_t>(strategy));
}

/// The inverse of `to_string`.
inline Strategy parse_strategy(std::string_view name) {
  constexpr std::array all{Strategy::full_shard, Strategy::shard_grad_op, Strategy::no_shard};
  for (Strategy const strategy : all) {
    if (to_string(strategy) == name) return strategy;
  }
  throw UsageError("unknown strategy ", detail::quote(name), ". Use one of ", detail::join(all),
                   '.');
}

/// Writes the row-major elements `range` of a tensor into host memory.
using RangeReader = std::function<void(TensorInfo const&, Range range, std::span<float> values)>;

/// Every rank gives the same options.
struct ShardingOptions {
  Strategy strategy = Strategy::full_shard;
  /// With each tensor's name, it keys the init ops.
  std::uint64_t seed = 0;
  /// If set, it replaces the init ops. Each rank is asked only for what it holds.
  RangeReader initial_values{};
  /// Whether acquiring a unit starts gathering the next one, in the order of the units.
  bool forward_prefetch = true;
  bool backward_prefetch = true;
  /// How many units can be live at once beside the root: the size of the pools of gather buffers
  /// and of gradient buffers. Unit i always uses buffer i mod this.
  int limit_all_gathers = 2;
  /// Gather into a buffer even where ranks could read each other's slices in place. That pays on a
  /// host with several NUMA nodes.
  bool copying_gather = false;
  /// The engine writes every element of every gradient, so they need not arrive zeroed.
  bool overwrites_gradients = false;
  /// The engine gives a micro-batch's gradients and loss as sums, not as means.
  bool sums = false;
};

/// One rank's micro-batch.
struct MicroBatch {
  /// Its share in the step's mean: a count of tokens, say. Zero means that this rank has no data,
  /// and its gradients and loss are not read.
  float weight = 1;
  /// Optional, in the placement's memory. The step reports the weighted mean of these.
  float const* loss = nullptr;
};

/// Bytes on one rank.
struct MemoryUse {
  std::size_t masters = 0;
  /// Zero where the engine computes with the masters.
  std::size_t compute_copies = 0;
  std::size_t gradients = 0;
  std::size_t gather_buffers = 0;
  std::size_t gradient_buffers = 0;

  [[nodiscard]] std::size_t total() const {
    return masters + compute_copies + gradients + gather_buffers + gradient_buffers;
  }
};

}  // namespace shardlib
