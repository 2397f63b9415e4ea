#pragma once

#include <shardlib/fsdp/flat_param.hpp>
#include <shardlib/fsdp/unit_layout.hpp>

#include <optional>
#include <vector>

namespace shardlib::detail {

/// Adds what a `FlatUnit` allocates on each rank.
inline void count_slices(UnitLayout const& layout, SliceFormat const& format, MemoryUse& use) {
  format.count(layout.trained, use);
  format.frozen_as(format.param_dtype).count(layout.frozen, use);
  format.frozen_as(DType::uint8).count(layout.typed, use);
}

/// This rank's slices of a unit's flat buffers. It is the untyped storage behind a
/// `FlatParamHandle`, and behind each unit of a `FullySharded`.
template <class Place>
class FlatUnit {
 public:
  /// Collective. `format` is that of the trained tensors, and `layout` must outlive this.
  FlatUnit(Group<Place> const& group, UnitLayout const& layout, SliceFormat const& format)
      : layout_{&layout}, trained_{group, layout.trained, format} {
    if (!layout.frozen.entries().empty())
      frozen_.emplace(group, layout.frozen, format.frozen_as(format.param_dtype));
    if (!layout.typed.entries().empty())
      typed_.emplace(group, layout.typed, format.frozen_as(DType::uint8));
  }

  [[nodiscard]] FlatParam<Place> const& trained() const { return trained_; }
  void free_gradient() { trained_.free_gradient(); }

  /// Appends the unit's flat buffers, the trained one first.
  void list(std::vector<FlatSlices const*>& all) const {
    all.push_back(&trained_);
    if (frozen_) all.push_back(&*frozen_);
    if (typed_) all.push_back(&*typed_);
  }

  /// Collective. Copies the whole unit into `memory`, of the layout's `gathered_size()` elements.
  void gather(void* memory, StreamRef<Place> stream) const {
    trained_.gather(memory, stream);
    gather_frozen(memory, stream);
  }

  /// Collective. The same without the trained tensors, for a caller that has its own way with them.
  void gather_frozen(void* memory, StreamRef<Place> stream) const {
    Gathered const to = layout_->split(memory);
    if (frozen_) frozen_->gather(const_cast<void*>(to.frozen), stream);
    if (typed_) typed_->gather(const_cast<void*>(to.typed), stream);
  }

  /// The whole unit with no gather, where the slices of all ranks form one array.
  [[nodiscard]] Gathered in_place() const {
    return {trained_.all_slices(), frozen_ ? frozen_->all_slices() : nullptr,
            typed_ ? typed_->all_slices() : nullptr};
  }

 private:
  UnitLayout const* layout_;
  FlatParam<Place> trained_;
  std::optional<FlatParam<Place>> frozen_;
  std::optional<FlatParam<Place>> typed_;
};

/// Runs `work`, which queues on `side`, between the earlier and the later work of `stream`.
template <class Stream, class Event>
void run_between(Stream stream, Stream side, Event& event, Callback<void()> work) {
  order_after(side, stream, event);  // the caller's earlier work may use the memory
  work();
  order_after(stream, side, event);  // its later work reads the result
}

}  // namespace shardlib::detail
