#include "llama/cpu/learner.hpp"
#include "llama/engine/engine.hpp"
#include "lm/cpu/device.hpp"
#include "lm/train/sharded_learner.hpp"

namespace lm::llama {

std::unique_ptr<Learner> make_cpu_learner(sl::Group<> const& world, Config const& config,
                                          LearnerOptions const& options) {
  return make_learner<Engine, CpuDevice>(world, config, options);
}

}  // namespace lm::llama
