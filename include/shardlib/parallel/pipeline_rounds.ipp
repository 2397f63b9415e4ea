#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/parallel/pipeline_rounds.hpp>

#include <algorithm>
#include <span>
#include <string>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY std::optional<PipelineAction> source_of(PipelineAction const& action,
                                                      PipelineShape const& shape) {
  auto const [pass, stage, micro_batch] = action;
  if (pass == Pass::forward && stage == 0) return std::nullopt;
  if (pass == Pass::forward) return PipelineAction{pass, stage - 1, micro_batch};
  if (stage + 1 == shape.stages) return PipelineAction{Pass::forward, stage, micro_batch};
  return PipelineAction{pass, stage + 1, micro_batch};
}

SHARDLIB_BODY std::optional<int> target_of(PipelineAction const& action,
                                           PipelineShape const& shape) {
  int const stage = action.stage + (action.pass == Pass::forward ? 1 : -1);
  if (stage < 0 || stage == shape.stages) return std::nullopt;
  return stage;
}

/// `left` has the actions that each place cannot reach.
[[noreturn]] inline void refuse_deadlock(std::span<std::span<PipelineAction const> const> left,
                                         PipelineShape const& shape) {
  std::string waits;
  for (std::size_t place = 0; place < left.size(); ++place) {
    if (left[place].empty()) continue;
    PipelineAction const& next = left[place].front();
    waits += concat(" At place ", place, ", ", next, " waits for ",
                    source_of(next, shape).value_or(next), '.');
  }
  throw UsageError("the schedule would deadlock.", waits, " Move an awaited action earlier.");
}

SHARDLIB_BODY std::vector<std::vector<PipelineAction>> rounds_of(PipelineShape const& shape,
                                                                 PipelineActions const& lists,
                                                                 Stride stride) {
  std::vector<std::span<PipelineAction const>> left(lists.begin(), lists.end());
  std::vector<std::vector<PipelineAction>> rounds;
  ByAction<std::size_t> round_of{shape, ~std::size_t{0}};
  auto const is_ready = [&](PipelineAction const& action) {
    std::optional<PipelineAction> const source = source_of(action, shape);
    if (!source) return true;
    return round_of[*source] < rounds.size() + (source->stage == action.stage ? 1 : 0);
  };
  while (!std::ranges::all_of(left, [](auto actions) { return actions.empty(); })) {
    std::vector<PipelineAction> round;
    for (auto& actions : left) {
      for (Pass const pass : {Pass::forward, Pass::backward}) {
        if (actions.empty() || actions.front().pass != pass || !is_ready(actions.front())) continue;
        round_of[round.emplace_back(actions.front())] = rounds.size();
        actions = actions.subspan(1);
        if (stride == Stride::one_action) break;
      }
    }
    if (round.empty()) refuse_deadlock(left, shape);
    rounds.push_back(std::move(round));
  }
  return rounds;
}

/// A lone send and a lone receive that follow each other become one call, and travel at once.
inline void append_exchange(std::vector<Instruction>& program, Instruction const& next) {
  if (!next.sent && !next.received) return;
  Instruction* const last = program.empty() ? nullptr : &program.back();
  if (last == nullptr || last->action || (last->sent && next.sent) ||
      (last->received && next.received))
    return program.push_back(next);
  if (next.sent) last->sent = next.sent;
  if (next.received) last->received = next.received;
}

SHARDLIB_BODY Programs programs_of(PipelineShape const& shape, PipelineActions const& lists,
                                   Stride stride) {
  int const places = shape.places;
  Programs programs(places);
  for (std::vector<PipelineAction> const& round : rounds_of(shape, lists, stride)) {
    for (PipelineAction const& action : round)
      programs[action.stage % places].push_back({.action = action});
    for (Pass const phase : {Pass::forward, Pass::backward}) {
      std::vector<Instruction> exchanges(places);
      for (PipelineAction const& action : round) {
        std::optional<int> const target = target_of(action, shape);
        if (action.pass != phase || !target || places == 1) continue;
        exchanges[action.stage % places].sent = exchanges[*target % places].received = action;
      }
      for (int place = 0; place < places; ++place)
        append_exchange(programs[place], exchanges[place]);
    }
  }
  return programs;
}

}  // namespace shardlib::detail
