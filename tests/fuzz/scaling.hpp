#pragma once

#include <shardlib/checkpoint/format/scaling_config.hpp>

#include "fuzz/target.hpp"

// The part of a model's config that says how its weights are scaled.

namespace fuzz {

inline void run_scaling(std::string_view input) {
  std::string const text{input};
  accepts<sl::FileError>("", [&] { sl::detail::parse_scaling_config(text, "c"); });
  accepts<sl::FileError>("", [&] { sl::detail::without_scaling(text); });
  std::string scaled;
  sl::Shape const tile{128, 128};
  if (!accepts<sl::FileError>("", [&] { scaled = sl::detail::with_scaling(text, {}, tile); }))
    return;
  require(sl::detail::parse_scaling_config(scaled, "c").tile == tile, "a tile reads back");
}

inline Seeds scaling_seeds() {
  return {R"({"a":1.5,"text_config":{"quantization_config":{"quant_method":"fp8",)"
          R"("scale_fmt":"ue8m0","weight_block_size":[128,64]}}})"};
}

}  // namespace fuzz
