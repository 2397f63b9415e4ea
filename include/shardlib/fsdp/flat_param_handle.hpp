#pragma once

#include <shardlib/fsdp/flat_layout.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/tensor/flat_storage.hpp>

#include <memory>
#include <span>
#include <vector>

namespace shardlib {
namespace detail {

/// What a `FlatParamHandle` stores, and where.
struct HandleOptions {
  /// Of the copy that the engine computes with.
  DType param_dtype = DType::float32;
  /// Keep that copy alone.
  bool is_frozen = false;
  /// Keep the slices in pinned host memory, on a GPU.
  bool is_offloaded = false;
  /// False if another group holds the replica that counts.
  bool primary = true;
  /// float32, or the parameter dtype to do without a compute copy.
  DType master_dtype = DType::float32;
  /// float32 or bfloat16.
  DType gradient_dtype = DType::float32;
  /// If set, codes of the master take the place of the compute copy. A frozen handle has none.
  BlockCodec codec = BlockCodec::none;
};

inline void require_sound_dtypes(DType param, DType master, DType gradient) {
  require_state_dtype("master_dtype", master);
  require_state_dtype("gradient_dtype", gradient);
  if (master == DType::float32 || master == param) return;
  throw UsageError("master_dtype is ", master, ", but the parameters are ", param,
                   ". Make them match.");
}

/// What a gather moves of a slice.
inline Index travelling_bytes(Index slice, DType dtype, BlockCodec codec) {
  return codec == BlockCodec::none ? static_cast<Index>(bytes_of(slice, dtype))
                                   : CodedRuns{nullptr, slice, codec}.run_bytes();
}

template <class Place>
struct SetUp;
template <class Place>
struct ShardingParts;
template <class Place>
class Gatherer;
template <class Place>
class StagedGather;
template <class Place>
class GradientPath;
template <class Place>
class Reducer;

}  // namespace detail

template <class Placed>
class ShardedModelBase;

/// The storage of a unit's trained tensors, or of its frozen ones: a name table over three flat
/// sharded tensors, which are the master, the compute copy and the gradient. Get one from
/// `FullySharded::handle`.
template <class Place = Cpu>
class FlatParamHandle {
 public:
  /// Where each tensor lies. It lasts as long as the handle.
  [[nodiscard]] FlatLayout const& layout() const { return *layout_; }

  /// This rank's piece of each tensor, in the order of the layout: of the master, or of a frozen
  /// tensor's only copy. Many are empty. The list and its memory last as long as the handle.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  /// The same with their gradients. A frozen handle has none.
  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }

  /// This rank's `layout().slice_size()` elements, in `master_dtype` and `gradient_dtype`. They
  /// last as long as the handle, and are in the placement's memory unless offloaded.
  /// @{
  [[nodiscard]] void* master_slice() const { return master_.data(); }
  [[nodiscard]] void* gradient_slice() const { return gradient_.data(); }
  /// @}

 private:
  friend struct detail::SetUp<Place>;
  friend class ShardedModelBase<Place>;
  friend struct detail::ShardingParts<Place>;
  friend class detail::Gatherer<Place>;
  friend class detail::StagedGather<Place>;
  friend class detail::GradientPath<Place>;
  friend class detail::Reducer<Place>;

  using HandleOptions = detail::HandleOptions;
  using Storage = detail::FlatStorage<Place>;

  /// What a rank will allocate for this layout.
  static MemoryUse memory_needed(FlatLayout const& layout, HandleOptions const& options);

  /// Collective over the ranks that share the unit, each of which takes one slice. The values start
  /// at zero.
  FlatParamHandle(Group<Place> const& group, FlatLayout layout, HandleOptions const& options);

  [[nodiscard]] HandleOptions const& options() const { return options_; }
  /// This rank's slice, as a shard of one flat tensor with no padding at its end.
  [[nodiscard]] Shard const& flat_shard() const { return flat_shard_; }
  /// The slice in the parameter dtype, which is all that a frozen handle has.
  [[nodiscard]] void* compute_slice() const { return compute_.data(); }
  /// The bytes of the compute slice, which under a codec are its codes and scales.
  [[nodiscard]] std::span<std::byte const> travelling_slice() const;

  /// Calls `fill(TensorId, Shard const&)` for this rank's piece of each tensor, in fp32 and in the
  /// placement's memory, on the group's stream. `refresh` comes next.
  void initialise(Callback<void(TensorId, Shard const&)> fill);

  /// Rounds or encodes the master into the compute copy, on `stream`. It is not collective.
  void refresh(StreamRef<Place> stream);
  /// Changes with the compute copy, if there is one apart from the master. The host waits for
  /// `stream`.
  [[nodiscard]] std::uint64_t fingerprint(StreamRef<Place> stream) const;

  /// Collective. Copies every rank's compute slice into `flat`, which has `layout().size()`
  /// elements of the parameter dtype, in the order of `stream`.
  /// @pre It has no codec.
  void gather(void* flat, StreamRef<Place> stream) const;
  static bool has_copy(HandleOptions const& options);
  static Index copy_bytes(FlatLayout const& layout, HandleOptions const& options);

  [[nodiscard]] bool is_encoded() const {
    return !options_.is_frozen && options_.codec != BlockCodec::none;
  }

  [[nodiscard]] BlockCodes codes() const;
  static FlatLayout checked(FlatLayout layout, int ranks);

  [[nodiscard]] Memory memory() const {
    return options_.is_offloaded ? detail::host_memory_of<Place> : Place::memory;
  }

  Storage allocate(char const* role, Index count, DType dtype, bool is_gathered) const;
  void list_shards();

  Group<Place> group_;
  HandleOptions options_;
  /// On the heap, so that shards and views keep pointing at it when the handle moves.
  std::unique_ptr<FlatLayout const> layout_;
  Storage master_;
  Storage gradient_;
  Storage compute_;
  std::vector<Shard> shards_;
  std::vector<Parameter> parameters_;
  std::unique_ptr<TensorInfo const> flat_info_;
  Shard flat_shard_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/flat_param_handle.ipp>
#endif
