#pragma once

#include <shardlib/comm/group.hpp>

#include <memory>

#include "gpt/train/learner.hpp"

namespace gpt {

/// Collective. Use the learner on the thread that made it.
std::unique_ptr<Learner> make_cpu_learner(sl::Group<> const& world, LearnerOptions const& options);

}  // namespace gpt
