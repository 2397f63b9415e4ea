#pragma once

#include "llama/model/tensors.hpp"
#include "lm/model/architecture.hpp"

namespace lm::llama {

class Llama final : public Architecture {
 public:
  Config config;

  [[nodiscard]] std::string family() const override { return "Llama or Qwen"; }
  [[nodiscard]] bool splits_tensors() const override { return true; }

  std::vector<SizeFlag> size_flags() override {
    return {{"--kv-heads", &kv_heads_, Sizes::max_width, "Of a fresh model; by default --heads"},
            {"--head-dim", &head_width_, Sizes::max_width,
             "Of a fresh model; by default the width over the heads"},
            {"--inner", &inner_width_, 4 * Sizes::max_width,
             "Of a fresh model's perceptrons; by default about 8/3 of the width"}};
  }

  void make_fresh(Sizes const& sizes) override {
    require_whole_heads(sizes, ", and transformers opens no such Llama, whatever its --head-dim");
    config = {sizes};
    if (kv_heads_ > 0) config.kv_heads = kv_heads_;
    if (head_width_ > 0) config.head_width = head_width_;
    if (inner_width_ > 0) config.inner_width = inner_width_;
    if (config.heads % config.kv_heads != 0) {
      throw sl::UsageError("--kv-heads ", config.kv_heads, " does not divide --heads ",
                           config.heads, ". Make the heads a multiple of it.");
    }
    if (config.head_width % 2 == 0) return;
    throw sl::UsageError("a head has ", config.head_width,
                         " columns, but they turn in pairs. Give an even --head-dim.");
  }

  void read(std::filesystem::path const& file) override { config = read_config(file); }

  void require_trainable(int tensor_ranks, bool has_dropout_flag) const override {
    require_degree(config, tensor_ranks);
    if (config.attention_dropout == 0 || has_dropout_flag) return;
    throw sl::UsageError("the model's attention_dropout is ", config.attention_dropout,
                         ", but only --dropout drops here. Give that a rate, or 0.");
  }

  [[nodiscard]] Sizes const& sizes() const override { return config; }
  [[nodiscard]] Index parameters() const override { return Tensors{config, true}.model.numel(); }
  [[nodiscard]] Arithmetic arithmetic() const override { return describe_arithmetic(config); }

  [[nodiscard]] Arithmetic arithmetic_in(std::filesystem::path const& file) const override {
    return describe_arithmetic(read_config(file));
  }

  [[nodiscard]] std::string config_json(RunFacts const& run,
                                        std::filesystem::path const& original) const override {
    return llama::config_json(config, run, original);
  }

  /// Old versions saved the frequencies, and a model without a head has no prefix.
  [[nodiscard]] std::optional<std::string> weight_name(std::string const& stored) const override {
    if (stored.ends_with("rotary_emb.inv_freq")) return std::nullopt;
    if (stored.starts_with(Tensors::prefix) || stored.starts_with("lm_head.")) return stored;
    return std::string{Tensors::prefix} + stored;
  }

  [[nodiscard]] std::function<void(sl::Listing&)> mapping() const override {
    return [queries = Index{config.heads} * config.head_width](sl::Listing& tensors) {
      tensors.split("{m}.qkv_proj.{t}", 0,
                    {{"{m}.q_proj.{t}", queries}, "{m}.k_proj.{t}", "{m}.v_proj.{t}"});
      tensors.split("{m}.gate_up_proj.{t}", 0, {"{m}.gate_proj.{t}", "{m}.up_proj.{t}"});
    };
  }

 private:
  int kv_heads_ = 0;
  int head_width_ = 0;
  int inner_width_ = 0;
};

}  // namespace lm::llama
