#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/core/pass.hpp>
#include <shardlib/kernels/block_codec.hpp>
#include <shardlib/tensor/shard.hpp>

#include <array>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardlib {

/// The engine computes and writes gradients in `ParamType`, and they are reduced in `ReduceType`.
/// `AlgorithmType` is `Ordered`, `Native`, or void for the placement's default.
template <class ParamType, class ReduceType = float, class AlgorithmType = void>
struct MixedPrecision {
  static_assert(TrainingFloat<ParamType> && TrainingFloat<ReduceType>,
                "shardlib: the parameter and reduce dtypes must each be float, bf16 or fp16");
  /// The template's arguments, as `FullySharded` reads them.
  /// @{
  using Param = ParamType;
  using Reduce = ReduceType;
  using Algorithm = AlgorithmType;
  /// @}
};

/// fp32 throughout. The engine computes with the masters, so there is no compute copy.
using FullPrecision = MixedPrecision<float>;

/// What is sharded, and how long a unit stays gathered. The names are PyTorch's.
enum class Strategy : std::uint8_t {
  /// Everything is sharded, and a gathered unit's buffer soon serves another.
  full_shard,
  /// Everything is sharded, but each unit stays gathered until the weights change.
  shard_grad_op,
  /// Every rank holds everything, and gradients are all-reduced.
  no_shard,
  /// `full_shard` among the ranks of a host, and replicas across hosts. See `shard_ranks`.
  hybrid_shard,
};

/// The enumerator's name, in static storage.
constexpr std::string_view to_string(Strategy strategy) {
  constexpr std::array names{"full_shard", "shard_grad_op", "no_shard", "hybrid_shard"};
  return names.at(static_cast<std::size_t>(strategy));
}

/// When the unit that backward needs next is gathered.
enum class BackwardPrefetch : std::uint8_t {
  /// Before the current unit's backward, so that the two overlap.
  before,
  /// After the current unit is released, and ahead of its reduction. It suits a pool of one.
  after,
  /// Only when it is acquired.
  off,
};

/// The enumerator's name, in static storage.
constexpr std::string_view to_string(BackwardPrefetch prefetch) {
  constexpr std::array names{"before", "after", "off"};
  return names.at(static_cast<std::size_t>(prefetch));
}

/// Writes the row-major elements `range` of a tensor into host memory.
using RangeReader = std::function<void(TensorInfo const&, Range range, std::span<float> values)>;

/// Every rank gives the same options.
// A new field also needs a row in option_table.hpp.
struct ShardingOptions {
  /// What is sharded. The engine's calls are the same under every strategy.
  Strategy strategy = Strategy::full_shard;
  /// Under `hybrid_shard`, how many consecutive ranks share a replica. Zero means the ranks
  /// of a host, or of the last of several `data_axes`.
  int shard_ranks = 0;
  /// The init ops draw their random values from this seed and each tensor's name.
  std::uint64_t seed = 0;
  /// A source of first weights. The init ops fill only what it does not write. Each rank is asked
  /// only for what it holds.
  RangeReader initial_values{};
  /// Take rank 0's `seed` and `initial_values`, whatever other ranks give. Rank 0 is then asked for
  /// every value, a few megabytes at a time.
  bool sync_module_states = false;
  /// The dtype of the model's floating-point buffers: float32, bfloat16 or float16.
  DType buffer_dtype = DType::float32;
  /// Whether acquiring a unit starts gathering the one that followed it in the first pass.
  bool forward_prefetch = true;
  /// When backward gathers the next unit, in the order of the first backward pass.
  BackwardPrefetch backward_prefetch = BackwardPrefetch::before;
  /// How many units can be live at once beside the root: the size of the pools of gather buffers
  /// and of gradient buffers. Unit i always uses buffer i mod this.
  int limit_all_gathers = 2;
  /// Gather into a buffer even where ranks could read each other's slices in place. That pays on a
  /// host with several NUMA nodes.
  bool copying_gather = false;
  /// The engine writes every element of every gradient, so they need not arrive zeroed.
  bool overwrites_gradients = false;
  /// The engine gives a micro-batch's gradients and loss as sums, not as means.
  bool gives_sums = false;

  /// The dtype of the weights that the optimizer updates. With bfloat16 parameters it may be
  /// bfloat16: there is then no master copy, and updates round stochastically.
  DType master_dtype = DType::float32;
  /// The dtype of the gradient shards. In bfloat16, each round's sum is rounded stochastically.
  DType gradient_dtype = DType::float32;
  /// How trained weights travel. They are encoded after each write, and the engine sees them
  /// decoded.
  BlockCodec gather_codec = BlockCodec::none;
  /// How gradients travel to their owners, which sum them in fp32. `no_shard` takes no codec.
  BlockCodec gradient_codec = BlockCodec::none;
  /// If set, a host has this many consecutive ranks, and gathers and reductions have two levels. A
  /// slice then crosses once to each host, and only a host's sum of gradients leaves it.
  int ranks_per_host = 0;
  /// Each host keeps the slices that it has received, shared among its ranks, until the weights
  /// change. Backward then gathers within the host.
  bool host_copy = false;
  /// For testing an engine. Each unit is lent as a private copy, which turns to NaN at its release,
  /// and a write to weights throws. It costs two whole models on each rank, and the host waits for
  /// each unit. AddressSanitizer turns it on for CPUs, and then stops at the faulty access itself.
  bool check_access = false;
  /// On a mesh, the axes whose ranks see different micro-batches, in the mesh's order. With none
  /// given they are "data" and "expert", where there are such axes. The options above count only
  /// those ranks.
  std::vector<std::string> data_axes{};
};

/// A unit's number. The root is 0, and the others follow in the wrap policy's order.
struct Unit {
  /// It must be below the model's `unit_count()`, or calls throw `UsageError`.
  std::size_t index = 0;
  /// Compares the numbers alone, whichever model they came from.
  friend bool operator==(Unit, Unit) = default;
};

/// The bytes that a sharded model takes on one rank.
struct MemoryUse {
  /// The slices of the master weights, with their padding.
  std::size_t masters = 0;
  /// The slices in the parameter dtype: those of frozen tensors, and those of trained tensors
  /// unless the engine computes with the masters.
  std::size_t compute_copies = 0;
  /// The gradient shards.
  std::size_t gradients = 0;
  /// The pool for whole units, and any host copy. It is zero where ranks read the slices in place.
  std::size_t gather_buffers = 0;
  /// The pool for whole gradients, the sums that `no_sync` keeps once it has been used, and the two
  /// buffers that offloaded shards stream through.
  std::size_t gradient_buffers = 0;
  /// The tensors that `Model::add_buffer` declared.
  std::size_t model_buffers = 0;
  /// How much of the masters, copies and gradients is in pinned memory and not on the GPU.
  std::size_t offloaded = 0;

  /// Host and device memory together. Optimizers count theirs in `state_bytes`.
  [[nodiscard]] std::size_t total() const {
    return masters + compute_copies + gradients + gather_buffers + gradient_buffers + model_buffers;
  }
};

}  // namespace shardlib
