#pragma once

#include <shardlib/core/box.hpp>
#include <shardlib/core/dtype.hpp>
#include <shardlib/core/view.hpp>
#include <shardlib/device/placement.hpp>
#include <shardlib/kernels/block_codec.hpp>

#include <concepts>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace shardlib {

/// What every rank knows about a tensor.
struct TensorInfo {
  std::string name;  ///< Its key in a checkpoint.
  Shape shape;       ///< Of the whole tensor, however it is sharded.
  /// Other names of the same tensor.
  std::vector<std::string> aliases{};
};

/// Picks tensors. It sees their original shapes, however they are sharded.
using Selector = std::function<bool(TensorInfo const&)>;

/// A piece of one tensor that this rank holds.
struct Shard {
  TensorInfo const* tensor = nullptr;  ///< Owned by the source that lists the shard.
  /// Where it lies in the tensor.
  Box box;
  /// Which row-major elements of the box. A slice of a flat buffer may end in mid-row.
  Range part;
  /// The first element of `part`.
  void* data = nullptr;
  /// @{
  /// What `data` holds, and where it is.
  DType dtype = DType::float32;
  Memory memory = Memory::host;
  /// @}
  /// False on a replica, so that each element counts once in a norm and is saved once.
  bool primary = true;
  /// Training never changes it, so averages and snapshots leave it out.
  bool is_constant = false;
  /// Its dtype is part of its meaning, as with the scales of a quantised tensor, so `cast_to`
  /// leaves it.
  bool keeps_dtype = false;
  /// Its replicas need not be equal, as with a batch norm's statistics, so only the primary is
  /// read.
  bool may_differ = false;
  /// It lies in one allocation with the rank's other shards of the tensor, as the segments of a
  /// fused tensor do, so one kernel or one copy may span several of them.
  bool shares_allocation = false;
};

namespace detail {

/// Whether `next` has more of the same tensor, and starts in memory where `shard` ends.
inline bool runs_on(Shard const& shard, Shard const& next) {
  return next.shares_allocation && next.tensor == shard.tensor &&
         next.data == advance(shard.data, shard.part.size(), shard.dtype);
}

}  // namespace detail

/// Stands for `ShardedView`, `LocalView` or `FullView`.
enum class ViewKind : std::uint8_t { sharded, local, full };

/// How a source shows its tensors to a checkpoint or a state dict.
struct ViewChoice {
  ViewKind kind = ViewKind::sharded;  ///< Only `full` heeds the two flags.
  /// For the full view: other ranks take part, but get nothing.
  bool rank0_only = false;
  /// For the full view: the tensors go to host memory.
  bool offload_to_host = false;

  /// Compares the flags even where the kind ignores them.
  friend bool operator==(ViewChoice const&, ViewChoice const&) = default;
};

/// Anything that holds shards: a sharded tensor, a model, an optimizer.
///
/// `shards()` lists every tensor on every rank, in the same order, with an empty shard where the
/// rank holds none of it. A tensor may have several shards, which follow each other in the list,
/// and ranks may differ in how many. The list and its addresses last as long as the source.
///
/// After `begin_access(stream)`, work on that stream may read and write the shards. After a write,
/// `end_write(stream)` refreshes whatever is derived from them. Both are collective. A reader makes
/// no second call, but its work must end before the source is next used on another stream.
///
/// Checkpoints also use these members, where a source has them:
///   `view()`                    a `ViewChoice&`, for when the caller names no view
///   `flat_shards()`             what `LocalView` shows instead of `shards()`, with...
///   `flat_layout()`             ...a text that differs whenever those mean something else
///   `has_pending_gradients()`   true between a backward pass and its step
template <class S>
concept ShardSource = requires(S& source, StreamRef<typename S::Place> stream) {
  { source.shards() } -> std::convertible_to<std::span<Shard const>>;
  source.begin_access(stream);
  source.end_write(stream);
};

/// A shard that is trained. The gradient and the compute copy match the master element for element.
struct Parameter {
  Shard master;  ///< The values that the optimizer updates.
  /// The sum, over micro-batches, of weight times mean gradient.
  void* gradient = nullptr;
  DType gradient_dtype = DType::float32;  ///< It may differ from the master's.
  /// The copy that the engine computes with, or null if that is the master itself.
  void* compute = nullptr;
  DType compute_dtype = DType::float32;  ///< Means nothing if `compute` is null.
  /// If set, in the placement's memory: zero when the tensor is frozen or no rank has used it. The
  /// gradient is then not read, and the step leaves the tensor and its optimizer state alone.
  std::uint8_t const* is_used = nullptr;
  /// With a codec, an update also encodes the master here. Zeros then pad it to whole blocks.
  /// Shards that lie end to end in one allocation are encoded as one, from the first one's codes.
  BlockCodes codes{};
};

/// One rank's micro-batch.
struct MicroBatch {
  /// Its share in the step's mean: a count of tokens, say. Zero means that this rank has no data,
  /// and its gradients and loss are not read.
  float weight = 1;
  /// Optional, in the placement's memory. It is read when the stream reaches the start of the
  /// backward pass. The step reports the weighted mean of these.
  float const* loss = nullptr;
};

/// Sums over the micro-batches of all ranks since the gradients were cleared.
struct Totals {
  double weight;  ///< What the step divides the gradients and the loss by.
  /// Of weight times mean loss.
  double loss;
  /// How many micro-batches had data, and the sum of their squared weights. They show whether two
  /// sources have weighed them alike, and are zero if that is unknown.
  /// @{
  double batches = 0;
  double squares = 0;
  /// @}
  /// How many of them had no `begin_backward_pass`, and so were taken to weigh 1.
  double assumed = 0;
};

/// A shard source with gradients, of any form.
///
/// `begin_access` also completes the gradients and `*totals()`, which is in the placement's memory.
/// `end_update` is `end_write` for a writer that has refreshed the compute copies and codes itself.
/// A step calls the optional `begin_update(stream)` in place of `begin_access`.
/// An optional `gradient_version()` changes with the gradients, so that a stale norm is refused.
template <class S>
concept GradientSource =
    ShardSource<S> && requires(S& source, StreamRef<typename S::Place> stream) {
      { source.totals() } -> std::convertible_to<Totals const*>;
      source.group().synchronize(stream);
      source.end_update(stream);
      source.clear_gradients(stream);
    };

/// A source with dense gradients, which is all that clippers and dense optimizers need.
template <class S>
concept ParameterSource = GradientSource<S> && requires(S& source) {
  { source.parameters() } -> std::convertible_to<std::span<Parameter const>>;
};

}  // namespace shardlib
