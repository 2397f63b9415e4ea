#pragma once

#include <vector>

#include "gpt/app/program.hpp"
#include "gpt/train/learner.hpp"

namespace gpt {

/// Collective. The one rank that `draws` continues the file's first token. The others lend their
/// shards once, and get nothing.
std::vector<Token> sample(Job const& job, Learner& learner, bool draws);

}  // namespace gpt
