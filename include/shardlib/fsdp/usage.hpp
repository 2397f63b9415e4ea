#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/fsdp/plan.hpp>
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

/// Which trained tensors have a gradient in this step. They are numbered unit by unit.
template <class Place>
class Usage {
 public:
  /// It is ready once the group's stream has been waited for. `status` must outlive it.
  Usage(Group<Place> const& world, ShardingPlan const& plan, SourceStatus& status)
      : world_{world}, first_of_{0} {
    for (UnitLayout const& unit : plan.units) {
      for (FlatLayout::Entry const& entry : unit.trained.entries())
        tensors_.push_back({&status.tensors[&entry.info]});
      first_of_.push_back(tensors_.size());
    }
    flags_ = local_buffer<std::uint8_t>(world, std::ssize(tensors_));
    Place::zero(flags_.data(), flags_.bytes(), world.stream());
  }

  /// The tensor's `Parameter::is_used`, in the placement's memory.
  [[nodiscard]] std::uint8_t const* flag(std::size_t tensor) const {
    return flags_.data() + tensor;
  }

  void set_frozen(std::size_t tensor, bool is_frozen) {
    TensorStatus& status = *tensors_[tensor].status;
    status.is_frozen = is_frozen;
    status.was_ever_chosen = true;
    status.is_newly_set = true;
  }

  /// Whether the unit's current backward gives this entry no gradient.
  [[nodiscard]] bool sits_out(std::size_t unit, std::size_t entry) const {
    return tensors_[first_of_[unit] + entry].sits_out();
  }

  /// The unit's current backward will give this entry no gradient.
  void pass_over(std::size_t unit, std::size_t entry) {
    tensors_[first_of_[unit] + entry].is_passed_over = true;
  }

  /// A backward that `counts` has used every tensor of the unit that did not sit out.
  void end_backward(std::size_t unit, bool counts) {
    for (std::size_t i = first_of_[unit]; i < first_of_[unit + 1]; ++i) {
      Tensor& tensor = tensors_[i];
      tensor.is_used |= counts && !tensor.sits_out();
      tensor.status->is_reached |= !tensor.status->is_frozen;
      tensor.is_passed_over = false;
    }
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
    for (Tensor& tensor : tensors_)
      tensor.is_used = tensor.status->is_reached = tensor.status->is_newly_set = false;
  }

 private:
  struct Tensor {
    [[nodiscard]] bool sits_out() const { return is_passed_over || status->is_frozen; }

    TensorStatus* status = nullptr;
    bool is_used = false;
    bool is_passed_over = false;
  };

  Group<Place> world_;
  /// The number of each unit's first tensor, and at the end the count of all.
  std::vector<std::size_t> first_of_;
  std::vector<Tensor> tensors_;
  Buffer<std::uint8_t, Place> flags_;
};

}  // namespace shardlib::detail
