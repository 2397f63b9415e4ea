#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/kernels/norm.hpp>
#include <shardlib/tensor/offload_stage.hpp>
#include <shardlib/tensor/shard.hpp>

#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Adds the sum of a later chunk to that of the first, which lies before it.
struct AddChunkSum {
  ExactSum* sums;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const { sums[0] = sums[0] + sums[1]; }
};

/// Measures some of a source's gradients in one read-only pass. The sum is exact across 64-element
/// blocks, so it does not depend on which rank holds which.
template <class Place>
class GradientMeter {
 public:
  /// The memory is ready once the group's stream has been waited for.
  GradientMeter(Group<Place> const& group, std::vector<Parameter> parameters,
                SharedStage<Place> stage, Norm norm = Norm::l2)
      : group_{group},
        parameters_{std::move(parameters)},
        stage_{std::move(stage)},
        blocks_{local_buffer<ExactSum>(group, 2)} {
    list_tasks(norm);
  }

  /// After the source's `begin_access`. Returns this rank's sum. The host waits only when the kind
  /// of norm changes.
  ExactSum* measure(Norm norm, StreamRef<Place> stream) {
    if (norm != norm_) {
      group_.synchronize(stream);
      list_tasks(norm);
      group_.synchronize(group_.stream());
    }
    Index slot = 0;
    tasks_.run(stream, [&](TaskList<NormBlocks> const& list) {
      Loops<Place>::sum_blocks(stream, list, blocks_.data() + slot);
      if (std::exchange(slot, 1) == 1) shardlib::for_each(stream, 1, AddChunkSum{blocks_.data()});
    });
    return blocks_.data();
  }

  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }

 private:
  void list_tasks(Norm norm) {
    norm_ = norm;
    tasks_ = {stage_, 1};
    for (Parameter const& parameter : parameters_) {
      if (!parameter.master.primary) continue;
      tasks_.add(parameter.master.part.size(), [&](OffloadPlan::Section& section) {
        FloatArray const gradient{parameter.gradient, parameter.gradient_dtype};
        return NormBlocks{section.of(gradient, parameter.master.memory, ArrayUse::read), norm,
                          parameter.is_used};
      });
    }
    tasks_.upload(group_);
  }

  Group<Place> group_;
  std::vector<Parameter> parameters_;
  SharedStage<Place> stage_;
  Norm norm_ = Norm::l2;
  StreamedTasks<NormBlocks, Place> tasks_;
  Buffer<ExactSum, Place> blocks_;
};

}  // namespace shardlib::detail
