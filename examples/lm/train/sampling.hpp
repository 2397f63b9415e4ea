#pragma once

#include <vector>

#include "lm/app/program.hpp"
#include "lm/train/learner.hpp"

namespace lm {

/// Collective. Each rank that `predicts` continues the file's first token, and all get the same.
/// The others lend their shards once, and get nothing.
std::vector<Token> sample(Job const& job, Learner& learner);

}  // namespace lm
