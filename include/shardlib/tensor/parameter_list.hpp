#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/tensor/shard.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardlib {

/// Parameters in the caller's own memory, for an engine that shards them itself and wants only a
/// clipper, an optimizer or a checkpoint.
///
/// Every rank adds the same tensors in the same order. The caller reduces and averages the
/// gradients, and they are never cleared.
template <class Placed = Cpu>
class ParameterList {
 public:
  using Place = Placed;  ///< Of the group, and of all the memory that is added.

  /// Which elements of a tensor this rank holds.
  struct Holding {
    /// The box that this rank holds some of. By default it is the whole tensor.
    std::optional<Box> box{};
    /// Row-major elements of the box. By default, all of them.
    std::optional<Range> part{};
    /// Where ranks hold the same elements, true on exactly one of them.
    bool primary = true;
  };

  /// Not collective. It keeps the group alive, and the host waits for the group's stream.
  explicit ParameterList(Group<Place> const& group)
      : group_{group}, totals_{detail::local_buffer<Totals>(group, 1)} {
    status_->is_callers_memory = true;
    Totals const one{1, 0};
    Place::copy(totals_.data(), &one, sizeof(one), group.stream());
    group.synchronize(group.stream());
  }

  /// `master` and `gradient` point at the held elements, and must outlive the list. A tensor that
  /// has no gradient needs no place here: save it as `replicated`, or adopt it as a ShardedTensor.
  template <TrainingFloat Master, TrainingFloat Gradient>
  void add(std::string name, Shape const& shape, Master* master, Gradient* gradient,
           Holding const& holding = {}) {
    if (status_.use_count() > 1) {
      throw UsageError(
          "an optimizer, a clipper or an average already uses this list, and would leave ",
          detail::quote(name), " out. Add every tensor first.");
    }
    Box const box = holding.box.value_or(Box::whole(shape));
    Range const part = holding.part.value_or(Range{0, box.numel()});
    if (!box.fits_in(shape) || part.begin < 0 || part.size() < 0 || part.end > box.numel()) {
      throw ShapeError("elements ", part, " of the box ", box, " are outside ", detail::quote(name),
                       " of shape ", shape, ". Correct the holding, or give the global shape.");
    }
    if (!part.empty()) {
      Place::require_accessible(master, "the master of " + detail::quote(name));
      Place::require_accessible(gradient, "the gradient of " + detail::quote(name));
    }
    TensorInfo const& tensor = tensors_.emplace_back(TensorInfo{std::move(name), shape});
    shards_.push_back(
        {&tensor, box, part, master, dtype_of<Master>, Place::memory, holding.primary});
    parameters_.push_back({shards_.back(), gradient, dtype_of<Gradient>});
  }

  /// @{
  /// For `ParameterSource`: one for each `add`, in order. The spans last until the next `add`.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }
  /// @}
  /// Over which norms are summed.
  [[nodiscard]] Group<Place> const& group() const { return group_; }
  /// The totals, in the placement's memory. The weight is always 1 and the loss 0.
  [[nodiscard]] Totals const* totals() const { return totals_.data(); }
  /// @{
  /// These do nothing, so the caller orders its own streams and clears its own gradients.
  void begin_access(StreamRef<Place> /*stream*/) const {}
  void end_write(StreamRef<Place> /*stream*/) const {}
  void end_update(StreamRef<Place> /*stream*/) const {}
  void clear_gradients(StreamRef<Place> /*stream*/) const {}
  /// @}

  /// What has happened to it, for the optimizers, clippers and checkpoints that work on it.
  [[nodiscard]] std::shared_ptr<SourceStatus> const& status() const { return status_; }

 private:
  /// A failed load leaves the list untouched, since the engine reads its memory unasked.
  std::shared_ptr<SourceStatus> status_ = std::make_shared<SourceStatus>();
  Group<Place> group_;
  Buffer<Totals, Place> totals_;
  std::deque<TensorInfo> tensors_;
  std::vector<Shard> shards_;
  std::vector<Parameter> parameters_;
};

}  // namespace shardlib
