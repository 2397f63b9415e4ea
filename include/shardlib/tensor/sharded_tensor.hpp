#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/tensor/init.hpp>
#include <shardlib/tensor/layout_check.hpp>
#include <shardlib/tensor/metadata.hpp>
#include <shardlib/tensor/shard.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <algorithm>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardlib {

/// Every rank gives the same options.
struct TensorOptions {
  /// The tensor's name in checkpoints. With the seed, it keys the random values.
  std::string name = "tensor";
  std::uint64_t seed = 0;  ///< One seed and name give the same values under any spec.
  /// Kept in the metadata, for the engine.
  bool requires_grad = false;
  /// Take the storage from `Group::allocate`. Collectives then move it without staging, and over
  /// shared memory other ranks can `read_remote`. Each rank takes as much as the fullest.
  bool shared = false;
};

/// A box of a tensor that this rank holds, and its memory, which it does not own.
template <class T>
struct LocalShard {
  TensorView<T> view;  ///< Contiguous, with the box's sizes as its shape.
  Box box;             ///< Where it lies in the whole tensor.
};

/// The placement of a tensor's group, given that of its memory.
template <class Storage>
struct GroupPlaceOf {
  using Type = Storage;  ///< Usually they are the same.
};

/// Pinned memory serves the groups of a device.
template <class Storage>
  requires requires { typename Storage::Device; }
struct GroupPlaceOf<Storage> {
  using Type = typename Storage::Device;  ///< That device's placement.
};

/// A tensor whose elements are spread over the ranks of a group, as `Spec` decides. Its shards are
/// in the memory of `Storage`. The group's placement differs from that only for `Pinned`.
///
/// Move-only. Construction is collective, and the values are then ready for any stream. The storage
/// is freed in the order of the group's stream.
///
/// Only construction communicates. References last until the tensor is moved or destroyed.
template <class T, class Spec, class Storage = Cpu,
          class GroupPlace = typename GroupPlaceOf<Storage>::Type>
class ShardedTensor {
  static_assert(detail::check_placement<Storage>());

  static_assert(Element<T>,
                "shardlib: T needs a dtype: use a number, bool, bf16 or fp16, or specialise "
                "DTypeTraits");
  static_assert(ShardingSpec<Spec>,
                "shardlib: Spec needs `std::vector<Box> boxes(Shape const& shape, int rank, "
                "int ranks) const`; see ChunkSpec for a model");
  static_assert(std::is_same_v<Storage, GroupPlace> || Storage::memory == Memory::pinned,
                "shardlib: only a Pinned tensor can live on a group of another placement");

 public:
  using Place = GroupPlace;  ///< The group's placement, which may not be `Storage`.
  using Value = T;           ///< The type of its elements.

  /// Collective. Allocates and initialises this rank's boxes, and waits for the group's stream.
  /// @throws MismatchError if ranks differ in shape, dtype, layout or options.
  /// @throws ShapeError if the spec does not give each element to one shard.
  template <class Init>
  ShardedTensor(Group<Place> const& group, Spec spec, Shape const& shape, Init const& init,
                TensorOptions const& options = {})
      : ShardedTensor{group, std::move(spec), shape, options} {
    allocate();
    T* next = storage_.data();
    bind([&](std::size_t i) { return std::exchange(next, next + padded(local_[i].box)); });
    for (Shard const& shard : shards_) {
      detail::initialise<T>(shard, init, options.seed, storage_stream());
    }
    group.synchronize(group.stream());
  }

  /// Collective. A tensor over the caller's memory: a contiguous array for each of this rank's
  /// boxes, which must outlive it unless it is given to `keep_alive`.
  static ShardedTensor adopt(Group<Place> const& group, Spec spec, Shape const& shape,
                             std::vector<std::span<T>> const& arrays,
                             TensorOptions const& options = {}) {
    ShardedTensor tensor{group, std::move(spec), shape, options};
    group.host().together("the adoption of a tensor", [&] { tensor.check_arrays(arrays); });
    tensor.status_->is_guarded = false;  // the caller reads its own memory unasked
    tensor.bind([&](std::size_t i) { return arrays[i].data(); });
    return tensor;
  }

  /// @{
  /// As given at construction. The shape is that of the whole tensor.
  [[nodiscard]] std::string const& name() const { return info_->name; }
  [[nodiscard]] Shape const& shape() const { return info_->shape; }
  [[nodiscard]] Spec const& spec() const { return spec_; }
  [[nodiscard]] TensorOptions const& options() const { return options_; }
  [[nodiscard]] Group<Place> const& group() const { return group_; }
  /// @}

  /// What this rank holds. The views last as long as the tensor, even if it is moved.
  [[nodiscard]] std::span<LocalShard<T> const> local_shards() const {
    status_->require_sound();
    return local_;
  }

  /// Makes an adopted tensor hold `owner`, in place of any earlier one, for as long as it lasts.
  void keep_alive(std::shared_ptr<void const> owner) { adopted_ = std::move(owner); }

  /// Keeps the local shards' memory, and the group that frees it, even after the tensor has gone.
  /// Adopted memory is kept only if its owner was given to `keep_alive`.
  [[nodiscard]] std::shared_ptr<void const> share() const {
    struct Share {
      Group<Place> group;
      std::shared_ptr<void const> own, adopted;
    };
    return std::make_shared<Share const>(Share{group_, storage_.share(), adopted_});
  }

  /// The boxes that any rank holds.
  [[nodiscard]] std::vector<Box> boxes_of(int rank) const {
    detail::require_rank("the rank in boxes_of", rank, group_.size());
    return spec_.boxes(shape(), rank, group_.size());
  }

  /// Describes every rank's shards, afresh from the spec. It is not collective.
  [[nodiscard]] TensorMetadata metadata() const {
    std::vector<ShardMetadata> shards = detail::all_shards(spec_, shape(), group_.size());
    for (ShardMetadata& shard : shards)
      shard.placement = placement_of(shard.placement.rank.value_or(0));
    return {name(),           shape(), dtype_of<T>, Storage::memory, options_.requires_grad,
            std::move(shards)};
  }

  /// Draws which rank holds what.
  friend std::string to_string(ShardedTensor const& tensor) { return to_string(tensor.metadata()); }

  /// Writes `to_string(tensor)`: the layout, and no values.
  template <class Traits>
  friend auto& operator<<(std::basic_ostream<char, Traits>& out, ShardedTensor const& tensor) {
    return out << to_string(tensor);
  }

  /// For `ShardSource`: the local shards, or one empty shard if this rank has none. They last as
  /// long as the tensor, even if it is moved.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  /// @{
  /// Nothing is derived from the shards, so there is nothing to wait for or refresh.
  void begin_access(StreamRef<Place> /*stream*/) const { status_->require_sound(); }
  void end_write(StreamRef<Place> /*stream*/) const {}
  /// @}

  /// What has happened to it, for the optimizers, clippers and checkpoints that work on it.
  [[nodiscard]] std::shared_ptr<SourceStatus> const& status() const { return status_; }

  /// A rank's shards that have elements, to be read in place. Nothing waits for their owner.
  /// @throws UsageError unless the tensor is `shared`, and its ranks share memory.
  [[nodiscard]] std::vector<LocalShard<T const>> shards_of(int rank) const {
    if (!options_.shared || !group_.shares_memory()) {
      throw UsageError("other ranks' shards of ", detail::quote(name()), " are out of reach. ",
                       "Create it with `shared` on a shared-memory group, or use `fetch`.");
    }
    status_->require_sound();
    std::vector<LocalShard<T const>> shards;
    Index at = storage_.size() * rank;
    for (Box const& box : boxes_of(rank)) {
      if (box.numel() == 0) continue;
      auto const* const all = static_cast<T const*>(group_.all_buffers(storage_.data()));
      shards.push_back({{all + std::exchange(at, at + padded(box)), box.sizes}, box});
    }
    return shards;
  }

 private:
  static constexpr bool on_gpu = Storage::memory == Memory::device;
  static constexpr bool in_group_memory = std::is_same_v<Storage, Place>;

  /// Agrees on the tensor and finds this rank's boxes, which have no memory yet.
  SHARDLIB_NOINLINE ShardedTensor(Group<Place> const& group, Spec spec, Shape const& shape,
                                  TensorOptions const& options)
      : group_{group},
        spec_{std::move(spec)},
        options_{options},
        info_{std::make_unique<TensorInfo>(TensorInfo{options.name, shape})} {
    constexpr std::string_view what = "the creation of a tensor";
    HostChannel const host = group.host();
    if constexpr (on_gpu) gpus_ = host.all_gather(what, Storage::device());
    std::string layout;
    host.together(what, [&] {
      layout = detail::describe_layout(spec_, name(), shape, group.size());
      for (Box const& box : boxes_of(group.rank())) local_.push_back({{}, box});
      if constexpr (requires { std::span<ShardPlacement const>{spec_.placements}; }) {
        detail::require_devices(spec_.placements, placement_of(group.rank()), group.size());
      }
    });
    host.agree(what, detail::concat(detail::quote(name()), ' ', dtype_of<T>, ' ', shape, " in ",
                                    Storage::memory, " memory with seed ", options.seed,
                                    options.requires_grad ? ", requires_grad" : "",
                                    options.shared ? ", shared\n" : "\n", layout));
  }

  [[nodiscard]] ShardPlacement placement_of(int rank) const {
    ShardPlacement placement{rank};
    placement.device = on_gpu ? DeviceKind::cuda : DeviceKind::cpu;
    if (on_gpu) placement.index = gpus_[static_cast<std::size_t>(rank)];
    return placement;
  }

  [[nodiscard]] StreamRef<Storage> storage_stream() const {
    if constexpr (in_group_memory) {
      return group_.stream();
    } else {
      return {};
    }
  }

  void allocate() {
    constexpr std::string_view what = "the allocation of a tensor";
    Index own = 0;
    for (LocalShard<T> const& shard : local_) own += padded(shard.box);
    if constexpr (in_group_memory) {
      if (options_.shared) {
        storage_ =
            group_.template allocate<T>(std::ranges::max(group_.host().all_gather(what, own)));
      } else {
        group_.host().together(what, [&] { storage_ = detail::local_buffer<T>(group_, own); });
      }
    } else {
      if (options_.shared) throw UsageError("a pinned tensor cannot be `shared`. Turn that off.");
      group_.host().together(what, [&] { storage_ = {own, storage_stream()}; });
    }
  }

  void check_arrays(std::vector<std::span<T>> const& arrays) const {
    if (options_.shared) throw UsageError("adopted memory cannot be `shared`. Turn that off.");
    if (arrays.size() != local_.size()) {
      throw ShapeError("got ", arrays.size(), " arrays for ", detail::quote(name()),
                       ". Give one for each of this rank's ", local_.size(), " boxes.");
    }
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      std::string const what = detail::concat("array ", i, " of ", detail::quote(name()));
      detail::require_count(what, detail::argument<Storage>(arrays[i], what).count,
                            local_[i].box.numel(), detail::concat("its box is ", local_[i].box));
    }
  }

  /// Gives the i-th box the memory at `address_of(i)`.
  template <class AddressOf>
  void bind(AddressOf address_of) {
    bool const primary = detail::is_primary(spec_, group_.rank());
    auto const list = [&](Box const& box, Index count, T* data) {
      shards_.push_back(
          {info_.get(), box, {0, count}, data, dtype_of<T>, Storage::memory, primary});
    };
    for (std::size_t i = 0; i < local_.size(); ++i) {
      local_[i].view = {address_of(i), local_[i].box.sizes};
      list(local_[i].box, local_[i].view.size(), local_[i].view.data());
    }
    if (local_.empty()) list(Box::whole(shape()), 0, nullptr);
  }

  static Index padded(Box const& box) { return detail::round_up(box.numel(), detail::block_size); }

  Group<Place> group_;
  Spec spec_;
  TensorOptions options_;
  std::unique_ptr<TensorInfo> info_;
  /// The number of each rank's GPU, if the tensor is on GPUs.
  std::vector<int> gpus_;
  Buffer<T, Storage> storage_;
  std::shared_ptr<void const> adopted_;

  std::vector<LocalShard<T>> local_;
  std::vector<Shard> shards_;
  std::shared_ptr<SourceStatus> status_ = detail::guarded_status();
};

namespace detail {

template <class T>
inline constexpr bool is_sharded_tensor = false;

template <class... Parameters>
inline constexpr bool is_sharded_tensor<ShardedTensor<Parameters...>> = true;

}  // namespace detail

/// Whether `T`, without const or reference, is some `ShardedTensor`.
template <class T>
inline constexpr bool is_sharded_tensor_v = detail::is_sharded_tensor<std::remove_cvref_t<T>>;

}  // namespace shardlib
