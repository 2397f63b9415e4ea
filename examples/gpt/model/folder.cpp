#include <fstream>
#include <iterator>

#include "gpt/model/folder.hpp"
#include "gpt/model/tensors.hpp"

namespace gpt {

SideFiles read_side_files(std::filesystem::path const& folder) {
  SideFiles files;
  for (char const* name :
       {"tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "added_tokens.json",
        "special_tokens_map.json", "generation_config.json"}) {
    std::filesystem::path const path = folder / name;
    if (std::error_code ignored; !is_regular_file(path, ignored)) continue;
    std::ifstream stream{path, std::ios::binary};
    if (!stream) throw sl::FileError("cannot read '", path.string(), "'. Check its permissions.");
    files[name].assign(std::istreambuf_iterator<char>{stream}, {});
  }
  return files;
}

std::optional<std::string> name_in_model(std::string const& stored) {
  if (stored.ends_with(".attn.bias") || stored.ends_with(".attn.masked_bias")) return std::nullopt;
  // A checkpoint's weights can start a new run too.
  if (stored.find(".exp_avg") != std::string::npos || stored.ends_with(".ema")) return std::nullopt;
  for (char const* const owner :
       {"adamw.", "ema.", "loss_scaler.", "sampler.", "trainer.", "callback.", run_prefix}) {
    if (stored.starts_with(owner)) return std::nullopt;
  }
  if (stored.starts_with(Tensors::prefix) || stored.starts_with("lm_head.")) return stored;
  return std::string{Tensors::prefix} + stored;
}

}  // namespace gpt
