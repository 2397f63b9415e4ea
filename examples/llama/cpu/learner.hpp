#pragma once

#include <shardlib/comm/group.hpp>

#include <memory>

#include "llama/model/config.hpp"
#include "lm/train/learner.hpp"

namespace lm::llama {

/// Collective. Use the learner on the thread that made it.
std::unique_ptr<Learner> make_cpu_learner(sl::Group<> const& world, Config const& config,
                                          LearnerOptions const& options);

}  // namespace lm::llama
