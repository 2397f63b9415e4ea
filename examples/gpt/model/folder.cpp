
#include <shardlib/checkpoint/disk/tensor_index.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>

#include "gpt/model/folder.hpp"
#include "gpt/model/tensors.hpp"

namespace gpt {

std::string checksum_of_weights(std::filesystem::path const& folder) {
  constexpr std::size_t chunk_bytes = std::size_t{1} << 20;
  sl::TensorFiles const files{folder};
  sl::detail::FileSet const& all = store_of(files).files();
  std::string checksum;
  for (std::size_t i = 0; i < all.size(); ++i) {
    auto const file = all.open(i);
    for (std::uint64_t at = 0, size = file->size(); at < size; at += chunk_bytes)
      checksum = sl::detail::checksum_of(
          file->read_text(at, std::min(chunk_bytes, size - at)).append(checksum));
  }
  return checksum;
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
