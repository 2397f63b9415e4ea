#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/tensor/init.hpp>
#include <shardlib/tensor/shard.hpp>
#include <shardlib/tensor/spec.hpp>

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardlib {

struct TensorOptions {
  /// With the seed, it keys the random values.
  std::string name = "tensor";
  std::uint64_t seed = 0;
  /// Take the storage from `Group::allocate`, so that collectives move it without staging.
  bool shared = false;
};

/// A tensor whose elements are spread over the ranks of a group, as `Spec` decides.
///
/// Move-only. Construction is collective, and the values are then ready for any stream. The storage
/// is freed in the order of the group's stream.
template <class T, class Spec, class Placed = Cpu>
class ShardedTensor {
  static_assert(Element<T>,
                "shardlib: T needs a dtype: use a number, bool, bf16 or fp16, or specialise "
                "DTypeTraits");
  static_assert(ShardingSpec<Spec>,
                "shardlib: Spec needs `std::vector<Box> boxes(Shape const& shape, int rank, "
                "int ranks) const`; see ChunkSpec for a model");

 public:
  using Place = Placed;

  struct LocalShard {
    TensorView<T> view;
    Box box;
  };

  /// @throws MismatchError if ranks differ in shape, dtype or options.
  template <class Init>
  ShardedTensor(Group<Place> const& group, Spec spec, Shape const& shape, Init const& init,
                TensorOptions const& options = {})
      : ShardedTensor{group, std::move(spec), shape, options} {
    Index own = 0;
    for (LocalShard const& shard : local_) own += padded(shard.box);
    if (options.shared) {
      own = std::ranges::max(group.host().all_gather("the size of a shared tensor", own));
      storage_ = group.template allocate<T>(own);
    } else {
      group.host().together("the allocation of a tensor",
                            [&] { storage_ = detail::local_buffer<T>(group, own); });
    }
    T* next = storage_.data();
    bind([&](std::size_t i) { return std::exchange(next, next + padded(local_[i].box)); });
    for (Shard const& shard : shards_) {
      detail::initialise<T>(shard, init, options.seed, group.stream());
    }
    group.synchronize(group.stream());
  }

  /// Collective. A tensor over the caller's memory: a contiguous array for each of this rank's
  /// boxes, which must outlive it.
  static ShardedTensor adopt(Group<Place> const& group, Spec spec, Shape const& shape,
                             std::vector<std::span<T>> const& arrays,
                             TensorOptions const& options = {}) {
    ShardedTensor tensor{group, std::move(spec), shape, options};
    group.host().together("the adoption of a tensor", [&] { tensor.check_arrays(arrays); });
    tensor.bind([&](std::size_t i) { return arrays[i].data(); });
    return tensor;
  }

  [[nodiscard]] std::string const& name() const { return info_->name; }
  [[nodiscard]] Shape const& shape() const { return info_->shape; }
  [[nodiscard]] Spec const& spec() const { return spec_; }
  [[nodiscard]] Group<Place> const& group() const { return group_; }

  /// What this rank holds. The views last as long as the tensor, even if it is moved.
  [[nodiscard]] std::span<LocalShard const> local_shards() const { return local_; }

  /// What any rank holds.
  [[nodiscard]] std::vector<Box> boxes_of(int rank) const {
    detail::require_rank("the rank in boxes_of", rank, group_.size());
    return spec_.boxes(shape(), rank, group_.size());
  }

  // A ShardSource. Nothing is derived from the shards, so there is nothing to wait for or refresh.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  void begin_access(StreamRef<Place> /*stream*/) const {}
  void end_write(StreamRef<Place> /*stream*/) const {}

 private:
  /// Agrees on the tensor and finds this rank's boxes, which have no memory yet.
  ShardedTensor(Group<Place> const& group, Spec spec, Shape const& shape,
                TensorOptions const& options)
      : group_{group},
        spec_{std::move(spec)},
        info_{std::make_unique<TensorInfo>(TensorInfo{options.name, shape})} {
    HostChannel const host = group.host();
    host.agree("the creation of a tensor",
               detail::concat(detail::quote(name()), ' ', dtype_of<T>, ' ', shape, " with seed ",
                              options.seed, options.shared ? ", shared" : ""));
    Index held = 0;
    host.together("the layout of a tensor", [&] { held = find_boxes(); });
    Index covered = 0;
    for (Index const count : host.all_gather("the layout of a tensor", held)) covered += count;
    if (covered != shape.numel()) {
      throw ShapeError("the boxes of ", detail::quote(name()), " hold ", covered, " elements, but ",
                       shape, " has ", shape.numel(),
                       ". The spec must be the same on every rank, and cover each element once.");
    }
  }

  Index find_boxes() {
    static_cast<void>(shape().numel());  // refuses an overflow before the spec meets it
    Index held = 0;
    for (Box const& box : boxes_of(group_.rank())) {
      if (!box.fits_in(shape())) {
        throw ShapeError("the spec gives the box ", box, ", which is outside ",
                         detail::quote(name()), " of shape ", shape(), '.');
      }
      held += box.numel();
      local_.push_back({{}, box});
    }
    return held;
  }

  void check_arrays(std::vector<std::span<T>> const& arrays) const {
    if (arrays.size() != local_.size()) {
      throw ShapeError("got ", arrays.size(), " arrays for ", detail::quote(name()),
                       ". Give one for each of this rank's ", local_.size(), " boxes.");
    }
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      std::string const what = detail::concat("array ", i, " of ", detail::quote(name()));
      detail::require_count(what, detail::argument<Place>(arrays[i], what).count,
                            local_[i].box.numel(), detail::concat("its box is ", local_[i].box));
    }
  }

  /// Gives the i-th box the memory at `address_of(i)`.
  template <class AddressOf>
  void bind(AddressOf address_of) {
    auto const list = [&](Box const& box, Index count, T* data) {
      shards_.push_back({info_.get(), box, {0, count}, data, dtype_of<T>, Place::memory});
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
  std::unique_ptr<TensorInfo> info_;
  Buffer<T, Place> storage_;
  std::vector<LocalShard> local_;
  std::vector<Shard> shards_;
};

}  // namespace shardlib
