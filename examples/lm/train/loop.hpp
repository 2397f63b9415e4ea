#pragma once

#include <shardlib/comm/any_group.hpp>

#include <functional>
#include <memory>

#include "lm/app/program.hpp"
#include "lm/train/learner.hpp"

namespace lm {

using MakeLearner = std::function<std::unique_ptr<Learner>(LearnerOptions const&)>;

/// Collective. One rank's whole run: it trains, exports, evaluates and samples. Rank 0 reports.
void train(Job job, sl::AnyGroup const& world, MakeLearner const& make_learner);

}  // namespace lm
