#pragma once

#include <shardlib/comm/any_group.hpp>

#include "gpt/app/program.hpp"
#include "gpt/train/learner.hpp"

namespace gpt {

/// Collective. One rank's whole run: it trains, exports, evaluates and samples. Rank 0 reports.
void train(Job const& job, Learner& learner, sl::AnyGroup const& world);

}  // namespace gpt
