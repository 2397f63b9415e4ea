#pragma once

#include <shardlib/fsdp/initial_values.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/tensor/flat_storage.hpp>

#include <memory>
#include <span>
#include <utility>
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
template <class Placed>
class Sharding;
template <class Place>
class Gatherer;
template <class Place>
class StagedGather;
template <class Place>
class GradientPath;
template <class Place>
class Reducer;

}  // namespace detail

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
  friend class detail::Sharding<Place>;
  friend class detail::Gatherer<Place>;
  friend class detail::StagedGather<Place>;
  friend class detail::GradientPath<Place>;
  friend class detail::Reducer<Place>;

  using HandleOptions = detail::HandleOptions;
  using Storage = detail::FlatStorage<Place>;

  /// What a rank will allocate for this layout.
  static MemoryUse memory_needed(FlatLayout const& layout, HandleOptions const& options) {
    Index const trained = options.is_frozen ? 0 : layout.slice_size();
    MemoryUse use{.masters = detail::bytes_of(trained, options.master_dtype),
                  .gradients = detail::bytes_of(trained, options.gradient_dtype)};
    if (has_copy(options))
      use.compute_copies = static_cast<std::size_t>(copy_bytes(layout, options));
    use.offloaded = options.is_offloaded ? use.total() : 0;
    return use;
  }

  /// Collective over the ranks that share the unit, each of which takes one slice. The values start
  /// at zero.
  SHARDLIB_NOINLINE FlatParamHandle(Group<Place> const& group, FlatLayout layout,
                                    HandleOptions const& options)
      : group_{group},
        options_{options},
        layout_{std::make_unique<FlatLayout const>(checked(std::move(layout), group.size()))} {
    detail::require_sound_dtypes(options.param_dtype, options.master_dtype, options.gradient_dtype);
    if (!options.is_frozen) {
      master_ = allocate("master", layout_->slice_size(), options.master_dtype, !has_copy(options));
      gradient_ = allocate("gradient", layout_->slice_size(), options.gradient_dtype, false);
    }
    compute_ = has_copy(options)
                   ? allocate("compute", copy_bytes(*layout_, options), DType::uint8, !is_encoded())
                   : master_;
    list_shards();
  }

  [[nodiscard]] HandleOptions const& options() const { return options_; }
  /// This rank's slice, as a shard of one flat tensor with no padding at its end.
  [[nodiscard]] Shard const& flat_shard() const { return flat_shard_; }
  /// The slice in the parameter dtype, which is all that a frozen handle has.
  [[nodiscard]] void* compute_slice() const { return compute_.data(); }
  /// The bytes of the compute slice, which under a codec are its codes and scales.
  [[nodiscard]] std::span<std::byte const> travelling_slice() const {
    return {static_cast<std::byte const*>(compute_.data()),
            static_cast<std::size_t>(copy_bytes(*layout_, options_))};
  }

  /// Calls `fill(TensorId, Shard const&)` for this rank's piece of each tensor, in fp32 and in the
  /// placement's memory, on the group's stream. `refresh` comes next.
  void initialise(detail::ShardFiller fill) {
    detail::fill_slice(group_, *layout_, group_.rank(), flat_shard_, fill);
  }

  /// Rounds or encodes the master into the compute copy, on `stream`. It is not collective.
  void refresh(StreamRef<Place> stream) {
    detail::FloatArray const master{master_.data(), options_.master_dtype};
    if (is_encoded()) {
      detail::Loops<Place>::for_each_row(stream, layout_->slice_size() / detail::block_size,
                                         detail::EncodeBlocks{master, codes()});
    } else if (!options_.is_frozen && has_copy(options_)) {
      detail::Loops<Place>::for_each_pack(
          stream, layout_->slice_size(),
          detail::Convert{master, {compute_.data(), options_.param_dtype}});
    }
  }

  /// Collective. Copies every rank's compute slice into `flat`, which has `layout().size()`
  /// elements of the parameter dtype, in the order of `stream`.
  /// @pre It has no codec.
  void gather(void* flat, StreamRef<Place> stream) const {
    if (layout_->size() == 0) return;
    detail::Span const span = detail::traced(group_, detail::Activity::communication, "all_gather",
                                             layout_->name(), stream);
    detail::Argument own{compute_.data(), layout_->slice_size(), options_.param_dtype};
    if (options_.is_offloaded) {
      own.data = detail::advance(flat, layout_->slice(group_.rank()).begin, own.dtype);
      Place::copy(own.data, compute_.data(), own.bytes(), stream);
    }
    detail::Call const call{.operation = detail::Operation::all_gather,
                            .dtype = own.dtype,
                            .count = own.count,
                            .label = detail::Call::make_label(layout_->name())};
    state_of(group_).transport->all_gather(call, own, flat, stream.native());
  }

  static bool has_copy(HandleOptions const& options) {
    return options.is_frozen || options.param_dtype != options.master_dtype ||
           options.codec != BlockCodec::none;
  }

  static Index copy_bytes(FlatLayout const& layout, HandleOptions const& options) {
    return detail::travelling_bytes(layout.slice_size(), options.param_dtype,
                                    options.is_frozen ? BlockCodec::none : options.codec);
  }

  [[nodiscard]] bool is_encoded() const {
    return !options_.is_frozen && options_.codec != BlockCodec::none;
  }

  [[nodiscard]] BlockCodes codes() const {
    return detail::CodedRuns{static_cast<std::byte*>(compute_.data()), layout_->slice_size(),
                             options_.codec}[0];
  }

  static FlatLayout checked(FlatLayout layout, int ranks) {
    if (layout.slices() == ranks) return layout;
    throw ShapeError("unit ", detail::quote(layout.name()), " is laid out in ", layout.slices(),
                     " slices, but its group has ", ranks, " ranks. Use one slice for each.");
  }

  [[nodiscard]] Memory memory() const {
    return options_.is_offloaded ? detail::host_memory_of<Place> : Place::memory;
  }

  Storage allocate(char const* role, Index count, DType dtype, bool is_gathered) const {
    return Storage::equal(group_, count, dtype, memory(),
                          {.name = layout_->name() + '.' + role,
                           .shared = is_gathered && group_.size() > 1 && !options_.is_offloaded});
  }

  void list_shards() {
    Range const slice = layout_->slice(group_.rank());
    Range const used{0, layout_->entries().empty() ? 0 : layout_->entries().back().range.end};
    flat_info_ =
        std::make_unique<TensorInfo const>(TensorInfo{layout_->name() + ".flat_param", {used.end}});
    flat_shard_ = {.tensor = flat_info_.get(),
                   .box = Box::whole(flat_info_->shape),
                   .part = detail::clamp(slice, used),
                   .data = options_.is_frozen ? compute_.data() : master_.data(),
                   .dtype = options_.is_frozen ? options_.param_dtype : options_.master_dtype,
                   .memory = memory(),
                   .primary = options_.primary,
                   .is_constant = options_.is_frozen};
    for (FlatLayout::Entry const& entry : layout_->entries()) {
      shards_.push_back(detail::shard_in_slice(*layout_, entry, group_.rank(), flat_shard_));
      if (options_.is_frozen) continue;
      Index const at = detail::clamp(entry.range, slice).begin - slice.begin;
      void* const copy = has_copy(options_) && !is_encoded()
                             ? detail::advance(compute_.data(), at, options_.param_dtype)
                             : nullptr;
      parameters_.push_back({shards_.back(),
                             detail::advance(gradient_.data(), at, options_.gradient_dtype),
                             options_.gradient_dtype, copy, options_.param_dtype});
      if (is_encoded()) parameters_.back().codes = detail::advance(codes(), at);
    }
  }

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
