#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/fsdp/tensor_class.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Carries flags to the placement's memory as a launch's argument, for which no host waits.
struct WriteFlags {
  static constexpr Index capacity = 4096;

  std::uint64_t bits[capacity / 64];
  std::uint8_t* flags;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const { flags[i] = bits[i / 64] >> (i % 64) & 1U; }
};

/// Which trained tensors have a gradient in this step.
template <class Place>
class Usage {
 public:
  /// It is ready once the group's stream has been waited for. `status` must outlive it.
  Usage(Group<Place> const& world, std::span<TensorClass const> classes, SourceStatus& status)
      : world_{world}, tensors_(classes.front().plan.unit_of.size()) {
    for (TensorClass const& each : classes) {
      for (UnitLayout const& unit : each.plan.units) {
        for (FlatLayout::Entry const& entry : unit.trained.entries())
          tensors_[entry.id.index] = {&entry, &status.tensors[&entry.info]};
      }
    }
    flags_ = local_buffer<std::uint8_t>(world, std::ssize(tensors_));
    Place::zero(flags_.data(), flags_.bytes(), world.stream());
  }

  /// The tensor's `Parameter::is_used`, in the placement's memory.
  [[nodiscard]] std::uint8_t const* flag(TensorId tensor) const {
    return flags_.data() + tensor.index;
  }

  void set_frozen(TensorId tensor, bool is_frozen) {
    TensorStatus& status = *tensors_[tensor.index].status;
    status.is_frozen = is_frozen;
    status.was_ever_chosen = true;
    status.is_newly_set = true;
  }

  /// Whether the current backward of its unit, for that stage, gives a tensor no gradient.
  [[nodiscard]] bool sits_out(TensorId tensor, int stage) const {
    return tensors_[tensor.index].sits_out(stage);
  }

  /// The current backward of its unit will give a tensor no gradient.
  void pass_over(TensorId tensor) { tensors_[tensor.index].is_passed_over = true; }

  /// A backward that `counts` has used every tensor of a flat buffer that did not sit out.
  void end_backward(FlatLayout const& layout, int stage, bool counts) {
    for (FlatLayout::Entry const& entry : layout.entries()) {
      Tensor& tensor = tensors_[entry.id.index];
      tensor.is_used |= counts && !tensor.sits_out(stage);
      tensor.reach();
      tensor.is_passed_over = false;
    }
  }

  /// Ranks must agree on what is reached, and a stage cannot know which units the others visit.
  void reach_all() {
    for (Tensor const& tensor : tensors_) tensor.reach();
  }

  /// Collective. A tensor is used if any rank has used it.
  void publish(StreamRef<Place> stream) {
    for (Index first = 0; first < flags_.size(); first += WriteFlags::capacity) {
      Index const count = std::min(Index{WriteFlags::capacity}, flags_.size() - first);
      WriteFlags write{{}, flags_.data() + first};
      for (Index i = 0; i < count; ++i) {
        Tensor const& tensor = tensors_[static_cast<std::size_t>(first + i)];
        write.bits[i / 64] |= std::uint64_t{tensor.is_used && !tensor.status->is_frozen}
                              << (i % 64);
      }
      shardlib::for_each(stream, count, write);
    }
    world_.all_reduce(flags_, flags_, {.op = ReduceOp::max, .label = "the tensors in use"}, stream);
  }

  void clear() {
    for (Tensor& tensor : tensors_) {
      if (tensor.status != nullptr)
        tensor.is_used = tensor.status->is_reached = tensor.status->is_newly_set = false;
    }
  }

 private:
  struct Tensor {
    [[nodiscard]] bool sits_out(int stage) const {
      return is_passed_over || status->is_frozen || !entry->is_at(stage);
    }
    void reach() const {
      if (status != nullptr) status->is_reached |= !status->is_frozen;
    }

    /// Both are null unless it is trained.
    FlatLayout::Entry const* entry = nullptr;
    TensorStatus* status = nullptr;
    bool is_used = false;
    bool is_passed_over = false;
  };

  Group<Place> world_;
  /// By id.
  std::vector<Tensor> tensors_;
  Buffer<std::uint8_t, Place> flags_;
};

}  // namespace shardlib::detail
