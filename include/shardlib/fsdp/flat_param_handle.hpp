#pragma once

#include <shardlib/fsdp/initial_values.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/tensor/flat_storage.hpp>

#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace shardlib {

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
};

/// The storage of a unit's trained tensors, or of its frozen ones: a name table over three flat
/// sharded tensors, which are the fp32 master, the compute copy and the gradient. Move-only.
template <class Place = Cpu>
class FlatParamHandle {
 public:
  /// What a rank will allocate for this layout.
  static MemoryUse memory_needed(FlatLayout const& layout, HandleOptions const& options) {
    std::size_t const floats =
        options.is_frozen ? 0 : detail::bytes_of(layout.slice_size(), DType::float32);
    MemoryUse use{.masters = floats, .gradients = floats};
    if (has_copy(options)) {
      use.compute_copies = detail::bytes_of(layout.slice_size(), options.param_dtype);
    }
    use.offloaded = options.is_offloaded ? use.total() : 0;
    return use;
  }

  /// Collective over the ranks that share the unit, each of which takes one slice. The values start
  /// at zero.
  SHARDLIB_NOINLINE FlatParamHandle(Group<Place> const& group, FlatLayout layout,
                                    HandleOptions const& options = {})
      : group_{group},
        options_{options},
        layout_{std::make_unique<FlatLayout const>(checked(std::move(layout), group.size()))} {
    if (!options.is_frozen) {
      master_ = allocate("master", DType::float32, !has_copy(options));
      gradient_ = allocate("gradient", DType::float32, false);
    }
    compute_ = has_copy(options) ? allocate("compute", options.param_dtype, true) : master_;
    list_shards();
  }

  /// What it was made with. The layout keeps its address when the handle moves.
  /// @{
  [[nodiscard]] FlatLayout const& layout() const { return *layout_; }
  [[nodiscard]] Group<Place> const& group() const { return group_; }
  [[nodiscard]] HandleOptions const& options() const { return options_; }
  /// @}

  /// This rank's piece of each tensor, in the order of the layout: of the master, or of a frozen
  /// tensor's only copy. Many are empty. The list and its memory last as long as the handle.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  /// The same with their gradients. A frozen handle has none.
  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }
  /// This rank's slice, as a shard of one flat tensor with no padding at its end.
  [[nodiscard]] Shard const& flat_shard() const { return flat_shard_; }

  /// This rank's slice, padding included, or nothing if the handle is frozen. It lasts as long as
  /// the handle, and is in the placement's memory unless offloaded.
  /// @{
  [[nodiscard]] std::span<float> master_slice() const { return floats_of(master_); }
  [[nodiscard]] std::span<float> gradient_slice() const { return floats_of(gradient_); }
  /// @}
  /// `layout().slice_size()` elements of the parameter dtype.
  [[nodiscard]] void* compute_slice() const { return compute_.data(); }

  /// Calls `fill(TensorId, Shard const&)` for this rank's piece of each tensor, in fp32 and in the
  /// placement's memory, on the group's stream. `refresh` comes next.
  void initialise(detail::ShardFiller fill) {
    detail::fill_slice(group_, *layout_, group_.rank(), flat_shard_, fill);
  }

  /// Rounds the master into the compute copy, on `stream`. It is not collective.
  void refresh(StreamRef<Place> stream) {
    if (options_.is_frozen || !has_copy(options_)) return;
    detail::Loops<Place>::for_each_pack(
        stream, layout_->slice_size(),
        detail::Convert{{master_.data()}, {compute_.data(), options_.param_dtype}});
  }

  /// Collective. Copies every rank's compute slice into `flat`, which has `layout().size()`
  /// elements of the parameter dtype, in the order of `stream`.
  void gather(void* flat, StreamRef<Place> stream) const {
    if (layout_->size() == 0) return;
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

 private:
  using Storage = detail::FlatStorage<Place>;

  static bool has_copy(HandleOptions const& options) {
    return options.is_frozen || options.param_dtype != DType::float32;
  }

  static FlatLayout checked(FlatLayout layout, int ranks) {
    if (layout.slices() == ranks) return layout;
    throw ShapeError("unit ", detail::quote(layout.name()), " is laid out in ", layout.slices(),
                     " slices, but its group has ", ranks, " ranks. Use one slice for each.");
  }

  [[nodiscard]] Memory memory() const {
    return options_.is_offloaded ? detail::host_memory_of<Place> : Place::memory;
  }

  Storage allocate(char const* role, DType dtype, bool is_gathered) const {
    return Storage::equal(group_, layout_->slice_size(), dtype, memory(),
                          {.name = layout_->name() + '.' + role,
                           .shared = is_gathered && group_.size() > 1 && !options_.is_offloaded});
  }

  [[nodiscard]] std::span<float> floats_of(Storage const& storage) const {
    return {static_cast<float*>(storage.data()),
            static_cast<std::size_t>(options_.is_frozen ? 0 : layout_->slice_size())};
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
                   .dtype = options_.is_frozen ? options_.param_dtype : DType::float32,
                   .memory = memory(),
                   .primary = options_.primary,
                   .is_constant = options_.is_frozen};
    for (FlatLayout::Entry const& entry : layout_->entries()) {
      shards_.push_back(detail::shard_in_slice(*layout_, entry, group_.rank(), flat_shard_));
      if (options_.is_frozen) continue;
      Index const at = static_cast<float*>(shards_.back().data) - master_slice().data();
      void* const copy =
          has_copy(options_) ? detail::advance(compute_.data(), at, options_.param_dtype) : nullptr;
      parameters_.push_back({shards_.back(), gradient_slice().data() + at, DType::float32, copy,
                             options_.param_dtype});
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
