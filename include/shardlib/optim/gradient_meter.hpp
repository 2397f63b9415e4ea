#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/device/task_table.hpp>
#include <shardlib/kernels/norm.hpp>
#include <shardlib/tensor/shard.hpp>

#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Measures some of a source's gradients in one read-only pass. The sum is exact across 64-element
/// blocks, so it does not depend on which rank holds which.
template <class Place>
class GradientMeter {
 public:
  /// The memory is ready once the group's stream has been waited for.
  GradientMeter(Group<Place> const& group, std::vector<Parameter> parameters, Norm norm = Norm::l2)
      : group_{group},
        parameters_{std::move(parameters)},
        blocks_{local_buffer<ExactSum>(group, 1)} {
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
    Loops<Place>::sum_blocks(stream, tasks_.list(), blocks_.data());
    return blocks_.data();
  }

  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }

 private:
  void list_tasks(Norm norm) {
    norm_ = norm;
    tasks_ = {};
    for (Parameter const& parameter : parameters_) {
      if (!parameter.master.primary) continue;
      tasks_.add({{parameter.gradient, parameter.gradient_dtype}, norm, parameter.is_used},
                 parameter.master.part.size());
    }
    tasks_.upload(group_.stream(), group_.allocator());
  }

  Group<Place> group_;
  std::vector<Parameter> parameters_;
  Norm norm_ = Norm::l2;
  TaskTable<NormBlocks, Place> tasks_;
  Buffer<ExactSum, Place> blocks_;
};

}  // namespace shardlib::detail
