#pragma once

#include <shardlib/parallel/pipeline_schedule.hpp>

#include <array>
#include <cstdint>

namespace lm {

enum class Schedule : std::uint8_t { gpipe, one_f_one_b, interleaved };

/// As --pipeline-schedule has them.
inline constexpr std::array schedule_names{"gpipe", "1f1b", "interleaved"};

inline char const* name_of(Schedule schedule) {
  return schedule_names.at(static_cast<std::size_t>(schedule));
}

inline sl::PipelineSchedule schedule_for(Schedule kind, sl::PipelineShape const& shape) {
  // A rank that has every stage gains nothing by keeping more than one micro-batch.
  if (shape.places == 1 || kind == Schedule::one_f_one_b) return sl::one_f_one_b(shape);
  return kind == Schedule::gpipe ? sl::gpipe(shape) : sl::interleaved_one_f_one_b(shape);
}

}  // namespace lm
