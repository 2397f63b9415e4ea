#pragma once

#include <shardlib/comm/any_group.hpp>

#include "lm/app/program.hpp"
#include "lm/train/learner.hpp"

namespace lm {

/// Collective. One rank's whole run: it trains, exports, evaluates and samples. Rank 0 reports.
void train(Job const& job, Learner& learner, sl::AnyGroup const& world);

}  // namespace lm
