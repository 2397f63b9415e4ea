#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/optim/parameter_runs.hpp>

#include <algorithm>
#include <utility>

namespace shardlib::detail {

/// Whether the elements of a run must follow each other in the whole tensor, as they do in memory.
enum class RunOrder : std::uint8_t { any, of_the_tensor };

/// The array from its element `count` on. A null one stays null.
inline FloatArray without_first(FloatArray array, Index count) {
  return {array.data == nullptr ? nullptr : advance(array.data, count, array.dtype), array.dtype};
}

/// Where the new weights of a parameter go, from the element `skipped` on.
inline WeightArrays weights_of(Parameter const& parameter, Index skipped) {
  Shard const& master = parameter.master;
  Index const first = master.box.global_index(master.tensor->shape, master.part.begin + skipped);
  return {without_first({master.data, master.dtype}, skipped),
          without_first({parameter.compute, parameter.compute_dtype}, skipped),
          static_cast<std::uint32_t>(hash_text(master.tensor->name) +
                                     static_cast<std::uint64_t>(first)),
          parameter.codes};
}

/// Whether a run goes on with `next`, given that their masters lie end to end.
inline bool goes_on_with(ParameterRun const& run, ParameterRun const& next, RunOrder order) {
  return next.gradient.data == without_first(run.gradient, run.count).data &&
         next.weights.compute.data == without_first(run.weights.compute, run.count).data &&
         (order == RunOrder::any ||
          next.weights.position == run.weights.position + static_cast<std::uint32_t>(run.count));
}

inline std::vector<ParameterRun> runs_in_order(std::span<Parameter const> parameters,
                                               RunOrder order) {
  std::vector<ParameterRun> runs;
  Index tensor = 0;
  bool may_join = false;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    Parameter const& parameter = parameters[i];
    Shard const& master = parameter.master;
    if (i > 0 && master.tensor != parameters[i - 1].master.tensor) ++tensor;
    may_join = may_join && runs_on(parameters[i - 1].master, master);
    Index const length =
        order == RunOrder::any ? master.box.numel() : run_length(master.box, master.tensor->shape);
    for (Index at = master.part.begin; at < master.part.end;) {
      Index const skipped = at - master.part.begin;
      ParameterRun const run{
          .parameter = i,
          .skipped = skipped,
          .count = std::min(length - at % length, master.part.end - at),
          .tensor = tensor,
          .weights = weights_of(parameter, skipped),
          .gradient = without_first({parameter.gradient, parameter.gradient_dtype}, skipped)};
      if (may_join && goes_on_with(runs.back(), run, order)) {
        runs.back().count += run.count;
      } else {
        runs.push_back(run);
      }
      may_join = true;
      at += run.count;
    }
  }
  return runs;
}

SHARDLIB_BODY std::vector<ParameterRun> runs_of(std::span<Parameter const> parameters) {
  return runs_in_order(parameters, RunOrder::any);
}

SHARDLIB_BODY UpdateRuns::UpdateRuns(std::span<Parameter const> parameters, DType state_dtype)
    : tasks{runs_of(parameters)} {
  auto const has_noise = [&](ParameterRun const& run) {
    return state_dtype == DType::bfloat16 || run.weights.master.dtype != DType::float32;
  };
  if (std::ranges::none_of(tasks, has_noise)) return;
  std::vector<ParameterRun> const whole =
      std::exchange(tasks, runs_in_order(parameters, RunOrder::of_the_tensor));
  if (tasks.size() == whole.size()) return;
  for (ParameterRun& run : tasks) run.weights.codes = {};
  for (ParameterRun const& run : whole) {
    if (run.weights.codes.codec != BlockCodec::none) encoded_later.push_back(run);
  }
}

}  // namespace shardlib::detail
