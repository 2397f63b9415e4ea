#include <shardlib/checkpoint/tensor_files.hpp>

#include "lm/model/folder.hpp"

namespace lm {

std::string checksum_of_weights(std::filesystem::path const& folder) {
  return sl::TensorFiles{folder}.checksum();
}

bool is_run_state(std::string const& stored) {
  for (char const* const owner : {"adamw.", "optimizer_", "ema.", "loss_scaler.", "sampler.",
                                  "trainer.", "callback.", run_prefix}) {
    if (stored.starts_with(owner)) return true;
  }
  return stored.find(".exp_avg") != std::string::npos || stored.ends_with(".ema");
}

}  // namespace lm
