#pragma once

#include "gpt/model/tensors.hpp"
#include "lm/model/architecture.hpp"

namespace lm::gpt {

class Gpt2 final : public Architecture {
 public:
  Config config;

  [[nodiscard]] std::string family() const override { return "GPT-2"; }

  void make_fresh(Sizes const& sizes) override {
    require_whole_heads(sizes, "");
    config = {sizes};
  }

  void read(std::filesystem::path const& file) override { config = read_config(file); }

  [[nodiscard]] Sizes const& sizes() const override { return config; }
  [[nodiscard]] Index parameters() const override { return Tensors{config, true}.model.numel(); }
  [[nodiscard]] Arithmetic arithmetic() const override { return describe_arithmetic(config); }

  [[nodiscard]] Arithmetic arithmetic_in(std::filesystem::path const& file) const override {
    return describe_arithmetic(read_config(file));
  }

  [[nodiscard]] std::string config_json(RunFacts const& run,
                                        std::filesystem::path const& original) const override {
    return gpt::config_json(config, run, original);
  }

  /// Old versions saved the masks, and left the prefix out.
  [[nodiscard]] std::optional<std::string> weight_name(std::string const& stored) const override {
    if (stored.ends_with(".attn.bias") || stored.ends_with(".attn.masked_bias"))
      return std::nullopt;
    if (stored.starts_with(Tensors::prefix) || stored.starts_with("lm_head.")) return stored;
    return std::string{Tensors::prefix} + stored;
  }
};

}  // namespace lm::gpt
