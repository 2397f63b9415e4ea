#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/core/float16.hpp>
#include <shardlib/parallel/pipeline_simulation.hpp>

#include <algorithm>
#include <limits>
#include <utility>

namespace shardlib {
namespace detail {

/// Each place's time in a simulation.
class PipelineClocks {
 public:
  PipelineClocks(PipelineShape const& shape, PipelineCosts const& costs)
      : costs_{&costs}, now_(shape.places), busy_(shape.places) {
    auto const is_sound = [](double cost) { return is_finite(cost) && cost >= 0; };
    if (!is_sound(costs.forward) || !is_sound(costs.backward) || !is_sound(costs.message) ||
        !std::ranges::all_of(costs.stage_factors, is_sound))
      throw UsageError("a cost of the pipeline is negative or not finite. Use 0 or more.");
    if (!costs.stage_factors.empty() && std::ssize(costs.stage_factors) != shape.stages) {
      throw UsageError("the costs have ", costs.stage_factors.size(), " factors for ", shape.stages,
                       " stages. Give one for each, or none.");
    }
  }

  [[nodiscard]] double now(std::size_t place) const { return now_[place]; }
  void wait(std::size_t place, double until) { now_[place] = std::max(now_[place], until); }

  void run(std::size_t place, PipelineAction const& action) {
    double const cost = (action.pass == Pass::forward ? costs_->forward : costs_->backward) *
                        (costs_->stage_factors.empty() ? 1 : costs_->stage_factors[action.stage]);
    now_[place] += cost;
    busy_[place] += cost;
  }

  [[nodiscard]] PipelineTiming timing() const {
    PipelineTiming timing{std::ranges::max(now_), busy_};
    for (double& time : timing.idle) time = timing.duration - time;
    return timing;
  }

 private:
  PipelineCosts const* costs_;
  std::vector<double> now_;
  std::vector<double> busy_;
};

/// A message starts when both of its ends have come to it. Programs that stall take for ever.
inline PipelineTiming time_programs(PipelineShape const& shape, Programs const& programs,
                                    PipelineCosts const& costs) {
  PipelineClocks clocks{shape, costs};
  ByAction<std::optional<double>> offered{shape};
  ByAction<std::optional<double>> awaited{shape};
  auto const try_to_run = [&](std::size_t place, Instruction const& instruction) {
    auto const& [action, sent, received] = instruction;
    if (action) clocks.run(place, *action);
    double const now = clocks.now(place);
    if (sent) offered[*sent] = now;
    if (received) awaited[*received] = now;
    std::optional<double> const taken = sent ? awaited[*sent] : now;
    std::optional<double> const given = received ? offered[*received] : now;
    if (!taken || !given) return false;
    if (!action) clocks.wait(place, std::max({now, *taken, *given}) + costs.message);
    return true;
  };
  std::vector<std::size_t> next(programs.size());
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (std::size_t place = 0; place < programs.size(); ++place) {
      std::size_t& at = next[place];
      for (; at < programs[place].size() && try_to_run(place, programs[place][at]); ++at)
        has_moved = true;
    }
  }
  for (std::size_t place = 0; place < programs.size(); ++place) {
    if (next[place] < programs[place].size())
      clocks.wait(place, std::numeric_limits<double>::max());
  }
  return clocks.timing();
}

SHARDLIB_BODY Programs quickest_programs(PipelineSchedule const& schedule) {
  PipelineShape const& shape = schedule.shape();
  Programs single = programs_of(shape, schedule.actions(), Stride::one_action);
  Programs paired = programs_of(shape, schedule.actions(), Stride::forward_then_backward);
  if (time_programs(shape, paired, {}).duration < time_programs(shape, single, {}).duration)
    return paired;
  return single;
}

}  // namespace detail

SHARDLIB_BODY PipelineTiming simulate(PipelineSchedule const& schedule,
                                      PipelineCosts const& costs) {
  PipelineShape const& shape = schedule.shape();
  detail::PipelineClocks clocks{shape, costs};
  detail::ByAction<double> end_of{shape};
  for (auto const& round :
       detail::rounds_of(shape, schedule.actions(), detail::Stride::one_action)) {
    for (PipelineAction const& action : round) {
      int const place = action.stage % shape.places;
      if (std::optional<PipelineAction> const source = detail::source_of(action, shape)) {
        bool const travels = source->stage % shape.places != place;
        clocks.wait(place, end_of[*source] + (travels ? costs.message : 0));
      }
      clocks.run(place, action);
      end_of[action] = clocks.now(place);
    }
  }
  return clocks.timing();
}

SHARDLIB_BODY PipelineTiming simulate_run(PipelineSchedule const& schedule,
                                          PipelineCosts const& costs) {
  return detail::time_programs(schedule.shape(), detail::quickest_programs(schedule), costs);
}

}  // namespace shardlib
