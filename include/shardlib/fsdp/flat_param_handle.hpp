#pragma once

#include <shardlib/fsdp/flat_layout.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/tensor/shard_io.hpp>
#include <shardlib/tensor/sharded_tensor.hpp>

#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace shardlib {

/// One unit's storage: a name table over three flat sharded tensors, which are the fp32 master, the
/// copy that the engine computes with, and the gradient. Move-only.
template <class Precision = FullPrecision, class Place = Cpu>
class FlatParamHandle {
 public:
  using Param = typename Precision::Param;

  /// What a rank will allocate for a unit of this layout.
  static MemoryUse memory_needed(FlatLayout const& layout) {
    auto const count = static_cast<std::size_t>(layout.slice_size());
    return {.masters = count * sizeof(float),
            .compute_copies = has_copy ? count * sizeof(Param) : 0,
            .gradients = count * sizeof(float)};
  }

  /// Collective over the ranks that share the unit, each of which takes one slice. The values start
  /// at zero. `primary` is false if another group holds the replica that counts.
  FlatParamHandle(Group<Place> const& group, FlatLayout layout, bool primary = true)
      : layout_{std::make_unique<FlatLayout const>(checked(std::move(layout), group.size()))},
        master_{flat<float>(group, "master", !has_copy)},
        gradient_{flat<float>(group, "gradient", false)} {
    if constexpr (has_copy) compute_.emplace(flat<Param>(group, "compute", true));
    Range const slice = layout_->slice(group.rank());
    for (FlatLayout::Entry const& entry : layout_->entries()) {
      Index const at = detail::clamp(entry.range, slice).begin - slice.begin;
      Shard const master{&entry.info,
                         Box::whole(entry.info.shape),
                         layout_->part(entry, group.rank()),
                         master_slice().data() + at,
                         DType::float32,
                         Place::memory,
                         primary};
      parameters_.push_back({master, gradient_slice().data() + at, DType::float32,
                             has_copy ? compute_slice().data() + at : nullptr, dtype_of<Param>});
    }
    Range const used{0, layout_->entries().empty() ? 0 : layout_->entries().back().range.end};
    flat_info_ =
        std::make_unique<TensorInfo const>(TensorInfo{layout_->name() + ".flat_param", {used.end}});
    flat_shard_ = {flat_info_.get(),
                   Box::whole(flat_info_->shape),
                   detail::clamp(slice, used),
                   master_slice().data(),
                   DType::float32,
                   Place::memory,
                   primary};
  }

  [[nodiscard]] FlatLayout const& layout() const { return *layout_; }
  [[nodiscard]] Group<Place> const& group() const { return master_.group(); }

  /// This rank's piece of each tensor, in the order of the layout. Many are empty.
  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }

  /// This rank's slice of the master, as a shard of one flat tensor with no padding at its end.
  [[nodiscard]] Shard const& flat_shard() const { return flat_shard_; }

  [[nodiscard]] std::span<float> master_slice() const { return slice_of(master_); }
  [[nodiscard]] std::span<float> gradient_slice() const { return slice_of(gradient_); }
  [[nodiscard]] std::span<Param> compute_slice() const {
    if constexpr (has_copy) {
      return slice_of(*compute_);  // NOLINT(bugprone-unchecked-optional-access)
    } else {
      return master_slice();
    }
  }

  /// Runs the model's init ops on this rank's pieces of the master.
  template <class... Inits>
  void initialise(Model<Inits...> const& model, std::uint64_t seed, StreamRef<Place> stream) {
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      std::visit(
          [&](auto const& op) {
            detail::initialise<float>(parameters_[i].master, op, seed, stream);
          },
          model.init_of(layout_->entries()[i].id));
    }
  }

  /// Reads this rank's pieces of the master instead.
  void initialise(RangeReader const& reader, StreamRef<Place> stream) {
    for (Parameter const& parameter : parameters_) {
      detail::write_shard({group(), stream}, parameter.master, [&](Range range, void* values) {
        reader(*parameter.master.tensor, range,
               {static_cast<float*>(values), static_cast<std::size_t>(range.size())});
      });
    }
  }

  /// Rounds the master into the compute copy.
  void refresh(StreamRef<Place> stream) {
    if constexpr (has_copy) {
      detail::convert<Place>(master_slice().data(), compute_slice().data(), layout_->slice_size(),
                             stream);
    }
  }

  /// Collective. Copies every rank's compute slice into `flat`, of `layout().size()` elements.
  void gather(std::span<Param> flat, StreamRef<Place> stream) const {
    group().all_gather(compute_slice(), flat, stream, layout_->name());
  }

 private:
  static constexpr bool has_copy = !std::is_same_v<Param, float>;

  template <class T>
  using Flat = ShardedTensor<T, ChunkSpec, Place>;

  static FlatLayout checked(FlatLayout layout, int ranks) {
    if (layout.slices() == ranks) return layout;
    throw ShapeError("unit ", detail::quote(layout.name()), " is laid out in ", layout.slices(),
                     " slices, but its group has ", ranks, " ranks. Use one slice for each.");
  }

  template <class T>
  Flat<T> flat(Group<Place> const& group, char const* role, bool is_gathered) const {
    return {group, ChunkSpec{}, Shape{layout_->size()}, init::Zeros{},
            TensorOptions{.name = layout_->name() + '.' + role,
                          .shared = is_gathered && group.size() > 1}};
  }

  template <class T>
  static std::span<T> slice_of(Flat<T> const& tensor) {
    return tensor.local_shards().front().view.span();
  }

  /// On the heap, so that shards and views keep pointing at it when the handle moves.
  std::unique_ptr<FlatLayout const> layout_;
  Flat<float> master_;
  Flat<float> gradient_;
  std::optional<Flat<Param>> compute_;
  std::vector<Parameter> parameters_;
  std::unique_ptr<TensorInfo const> flat_info_;
  Shard flat_shard_;
};

}  // namespace shardlib
