#include <string>

#include "lm/train/learner.hpp"

namespace lm {

void LearnerOptions::require_mesh_of(int ranks) const {
  Index const product = Index{pipeline_ranks} * expert_ranks * tensor_ranks;
  if (ranks % product == 0) return;
  std::string factors;
  for (auto const& [flag, degree] : {std::pair{"--pipeline ", pipeline_ranks},
                                     {"--expert ", expert_ranks},
                                     {"--tensor ", tensor_ranks}}) {
    if (degree > 1) factors += (factors.empty() ? "" : " x ") + (flag + std::to_string(degree));
  }
  throw sl::UsageError(factors, " does not divide the number of ranks, which is ", ranks,
                       ". Make --ranks, or the launcher's, a multiple of ", product, '.');
}

int LearnerOptions::stages() const {
  bool const interleaves = pipeline_ranks > 1 && schedule == Schedule::interleaved;
  return pipeline_ranks * (interleaves ? pipeline_chunks : 1);
}

}  // namespace lm
