#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/parallel/pipeline_rounds.hpp>
#include <shardlib/parallel/pipeline_schedule.hpp>

#include <algorithm>
#include <utility>

namespace shardlib {
namespace detail {

inline void require_pipeline_shape(PipelineShape const& shape) {
  if (shape.places < 1 || shape.stages < shape.places || shape.micro_batches < 0) {
    throw UsageError(
        "a pipeline cannot have ", shape.places, " places, ", shape.stages, " stages and ",
        shape.micro_batches,
        " micro-batches. Give it a place, a stage for each place, and no negative count.");
  }
  static_cast<void>(Shape{2, shape.stages, shape.micro_batches}.numel());  // it refuses an overflow
}

/// A place's actions of one pass. Micro-batches go in `groups` of nearly equal size, and a group
/// visits all of the place's stages before the next begins. Stages are counted up to a multiple of
/// the places, so that all places have lists of one length.
inline std::vector<PipelineAction> actions_by_group(PipelineShape const& shape, int place,
                                                    Pass pass, Index groups) {
  int const chunks = ceil_div(shape.stages, shape.places);
  std::vector<PipelineAction> actions;
  for (Index group = 0, first = 0; group < groups; ++group) {
    Index const end = first + ceil_div(shape.micro_batches - first, groups - group);
    for (int visit = 0; visit < chunks; ++visit) {
      int const chunk = pass == Pass::forward ? visit : chunks - 1 - visit;
      for (Index i = first; i < end; ++i)
        actions.push_back({pass, chunk * shape.places + place, i});
    }
    first = end;
  }
  return actions;
}

/// Each place runs `lead(place)` forwards, then a forward and a backward in turn, then the rest.
template <class Lead>
PipelineSchedule alternating_schedule(PipelineShape const& shape, Index groups, Lead lead) {
  PipelineActions lists(shape.places);
  for (int place = 0; place < shape.places; ++place) {
    auto const forwards = actions_by_group(shape, place, Pass::forward, groups);
    auto const backwards = actions_by_group(shape, place, Pass::backward, groups);
    Index const count = std::ssize(forwards);
    Index const ahead = std::min(lead(place), count);
    for (Index i = 0; i < count + ahead; ++i) {
      if (i < count) lists[place].push_back(forwards[i]);
      if (i >= ahead) lists[place].push_back(backwards[i - ahead]);
    }
    std::erase_if(lists[place], [&](auto const& action) { return action.stage >= shape.stages; });
  }
  return {shape, std::move(lists)};
}

/// A lone place waits for nobody, so it finishes each micro-batch before the next.
inline PipelineSchedule serial_schedule(PipelineShape const& shape) {
  std::vector<PipelineAction> list;
  for (Index i = 0; i < shape.micro_batches; ++i) {
    for (int stage = 0; stage < shape.stages; ++stage) list.push_back({Pass::forward, stage, i});
    for (int stage = shape.stages; stage-- > 0;) list.push_back({Pass::backward, stage, i});
  }
  return {shape, {list}};
}

/// 1F1B, in which each place runs `stagger` more forwards ahead than the next.
inline PipelineSchedule staggered_schedule(PipelineShape const& shape, Index stagger) {
  if (shape.places == 1) return serial_schedule(shape);
  // A group smaller than the ring would leave places idle, so the others share the remainder.
  Index const groups = std::max<Index>(shape.micro_batches / shape.places, 1);
  Index const to_last_chunk =
      (ceil_div(shape.stages, shape.places) - 1) * ceil_div(shape.micro_batches, groups);
  return alternating_schedule(shape, groups, [&](int place) {
    return to_last_chunk + stagger * (shape.places - 1 - place);
  });
}

}  // namespace detail

SHARDLIB_BODY PipelineSchedule::PipelineSchedule(PipelineShape const& shape,
                                                 PipelineActions actions)
    : shape_{shape}, actions_{std::move(actions)} {
  detail::require_pipeline_shape(shape);
  if (std::ssize(actions_) != shape.places) {
    throw UsageError("a schedule for ", shape.places, " places has ", actions_.size(),
                     " lists of actions. Give one for each place.");
  }
  require_each_action_once();
  detail::rounds_of(shape, actions_, detail::Stride::one_action);  // it refuses a deadlock
  assign_slots();
}

SHARDLIB_BODY void PipelineSchedule::require_each_action_once() const {
  detail::ByAction<bool> is_listed{shape_};
  for (int place = 0; place < shape_.places; ++place) {
    for (PipelineAction const& action : actions_[place]) {
      if (action.stage < 0 || action.stage >= shape_.stages || action.micro_batch < 0 ||
          action.micro_batch >= shape_.micro_batches) {
        throw UsageError("the schedule has ", action, ", but is for ", shape_.stages,
                         " stages and ", shape_.micro_batches,
                         " micro-batches. Count both from 0.");
      }
      if (int const home = action.stage % shape_.places; home != place) {
        throw UsageError("the schedule has ", action, " at place ", place, ". Move it to place ",
                         home, ", where that stage lies.");
      }
      if (std::exchange(is_listed[action], true))
        throw UsageError("the schedule has ", action, " twice. List each action once.");
    }
  }
  for (Index i = 0; i < shape_.micro_batches * shape_.stages; ++i) {
    for (Pass const pass : {Pass::forward, Pass::backward}) {
      PipelineAction const action{pass, static_cast<int>(i % shape_.stages), i / shape_.stages};
      if (is_listed[action]) continue;
      throw UsageError("the schedule lacks ", action, ". Add it at place ",
                       action.stage % shape_.places, '.');
    }
  }
}

SHARDLIB_BODY void PipelineSchedule::assign_slots() {
  std::vector<detail::NumberPool> pools(shape_.stages);
  slot_of_.resize(shape_.stages * shape_.micro_batches);
  for (auto const& list : actions_) {
    for (auto const [pass, stage, micro_batch] : list) {
      int& slot = slot_of_[stage * shape_.micro_batches + micro_batch];
      if (pass == Pass::forward) slot = pools[stage].take();
      if (pass == Pass::backward) pools[stage].give_back(slot);
    }
  }
  for (detail::NumberPool const& pool : pools) slots_.push_back(pool.count());
}

SHARDLIB_BODY int PipelineSchedule::slots(int stage) const {
  if (stage >= 0 && stage < shape_.stages) return slots_[stage];
  throw UsageError("the schedule has no stage ", stage, ". Use 0 to ", shape_.stages - 1, '.');
}

SHARDLIB_BODY int PipelineSchedule::slot(int stage, Index micro_batch) const {
  if (slots(stage) > 0 && micro_batch >= 0 && micro_batch < shape_.micro_batches)
    return slot_of_[stage * shape_.micro_batches + micro_batch];
  throw UsageError("the schedule has no micro-batch ", micro_batch, ". Count its ",
                   shape_.micro_batches, " from 0.");
}

SHARDLIB_BODY bool PipelineSchedule::has_rising_backwards() const {
  std::vector<Index> due(shape_.stages);
  for (auto const& list : actions_) {
    for (auto const [pass, stage, micro_batch] : list) {
      if (pass == Pass::backward && micro_batch != due[stage]++) return false;
    }
  }
  return true;
}

SHARDLIB_BODY std::string PipelineSchedule::describe() const {
  std::string text =
      detail::concat(shape_.stages, " stages and ", shape_.micro_batches, " micro-batches\n");
  for (int place = 0; place < shape_.places; ++place) {
    for (PipelineAction const& action : actions_[place])
      text += detail::concat("place ", place, " runs ", action, '\n');
  }
  return text;
}

SHARDLIB_BODY PipelineSchedule gpipe(PipelineShape const& shape) {
  detail::require_pipeline_shape(shape);
  return detail::alternating_schedule(shape, 1, [](int /*place*/) { return Shape::max_elements; });
}

SHARDLIB_BODY PipelineSchedule one_f_one_b(PipelineShape const& shape) {
  detail::require_pipeline_shape(shape);
  return detail::staggered_schedule(shape, 1);
}

SHARDLIB_BODY PipelineSchedule interleaved_one_f_one_b(PipelineShape const& shape) {
  detail::require_pipeline_shape(shape);
  return detail::staggered_schedule(shape, shape.stages > shape.places ? 2 : 1);
}

}  // namespace shardlib
