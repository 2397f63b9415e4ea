
#include <shardlib/checkpoint/tensor_files.hpp>

#include "gpt/model/folder.hpp"
#include "gpt/model/tensors.hpp"

namespace gpt {

std::string checksum_of_weights(std::filesystem::path const& folder) {
  return sl::TensorFiles{folder}.checksum();
}

std::optional<std::string> name_in_model(std::string const& stored) {
  if (stored.ends_with(".attn.bias") || stored.ends_with(".attn.masked_bias")) return std::nullopt;
  // A checkpoint's weights can start a new run too.
  if (stored.find(".exp_avg") != std::string::npos || stored.ends_with(".ema")) return std::nullopt;
  for (char const* const owner : {"adamw.", "optimizer_", "ema.", "loss_scaler.", "sampler.",
                                  "trainer.", "callback.", run_prefix}) {
    if (stored.starts_with(owner)) return std::nullopt;
  }
  if (stored.starts_with(Tensors::prefix) || stored.starts_with("lm_head.")) return stored;
  return std::string{Tensors::prefix} + stored;
}

}  // namespace gpt
