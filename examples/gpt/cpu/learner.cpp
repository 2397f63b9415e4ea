#include "gpt/cpu/device.hpp"
#include "gpt/cpu/learner.hpp"
#include "gpt/train/sharded_learner.hpp"

namespace gpt {

std::unique_ptr<Learner> make_cpu_learner(sl::Group<> const& world, LearnerOptions const& options) {
  return make_learner<CpuDevice>(world, options);
}

}  // namespace gpt
