#pragma once

#include <algorithm>

#include "llama/model/tensors.hpp"
#include "lm/model/architecture.hpp"

namespace lm::llama {

class Llama final : public Architecture {
 public:
  Config config;

  [[nodiscard]] std::string family() const override { return "Llama, Qwen or Mixtral"; }
  [[nodiscard]] bool splits_tensors() const override { return true; }

  std::vector<SizeFlag> size_flags() override {
    return {{"--kv-heads", &kv_heads_, Sizes::max_width, "Of a fresh model; by default --heads"},
            {"--head-dim", &head_width_, Sizes::max_width,
             "Of a fresh model; by default the width over the heads"},
            {"--inner", &inner_width_, 4 * Sizes::max_width,
             "Of a fresh model's perceptrons; by default about 8/3 of the width"},
            {"--experts", &experts_, Config::max_experts,
             "Make a fresh model a Mixtral, with this many perceptrons in each block",
             "For the number of ranks that share out the experts, use --expert."},
            {"--experts-per-token", &experts_per_token_, Config::max_experts,
             "How many of those each token goes to; by default 2"}};
  }

  void make_fresh(Sizes const& sizes) override {
    require_whole_heads(sizes, ", and transformers opens no such Llama, whatever its --head-dim");
    config = {sizes};
    if (kv_heads_ > 0) config.kv_heads = kv_heads_;
    if (head_width_ > 0) config.head_width = head_width_;
    if (inner_width_ > 0) config.inner_width = inner_width_;
    settle_experts();
    if (config.heads % config.kv_heads != 0) {
      throw sl::UsageError("--kv-heads ", config.kv_heads, " does not divide --heads ",
                           config.heads, ". Make the heads a multiple of it.");
    }
    if (config.head_width % 2 == 0) return;
    throw sl::UsageError("a head has ", config.head_width,
                         " columns, but they turn in pairs. Give an even --head-dim.");
  }

  void read(std::filesystem::path const& file) override { config = read_config(file); }

  void require_trainable(bool has_dropout_flag) const override {
    if (config.attention_dropout == 0 || has_dropout_flag) return;
    throw sl::UsageError("the model's attention_dropout is ", config.attention_dropout,
                         ", but only --dropout drops here. Give that a rate, or 0.");
  }

  void require_divisible(int tensor_ranks, int grains) const override {
    require_grains(config, grains);
    require_degree(config, tensor_ranks);
  }

  [[nodiscard]] Sizes const& sizes() const override { return config; }
  [[nodiscard]] int experts() const override { return config.experts; }
  [[nodiscard]] Index parameters() const override { return Tensors{config, true}.model.numel(); }
  [[nodiscard]] Arithmetic arithmetic() const override { return describe_arithmetic(config); }

  [[nodiscard]] Arithmetic arithmetic_in(std::filesystem::path const& file) const override {
    return describe_arithmetic(read_config(file));
  }

  [[nodiscard]] std::string config_json(RunFacts const& run,
                                        std::filesystem::path const& original) const override {
    return llama::config_json(config, run, original);
  }

  /// Old versions saved the frequencies, a model without a head has no prefix, and transformers 5
  /// can save a Mixtral under the names that it holds it by.
  [[nodiscard]] std::optional<std::string> weight_name(std::string const& stored) const override {
    if (stored.ends_with("rotary_emb.inv_freq")) return std::nullopt;
    bool const is_whole = stored.starts_with(Tensors::prefix) || stored.starts_with("lm_head.");
    std::string name = is_whole ? stored : std::string{Tensors::prefix} + stored;
    constexpr std::string_view held = ".mlp.";
    if (std::size_t const at = name.find(held); config.experts > 0 && at != std::string::npos)
      name.replace(at, held.size(), ".block_sparse_moe.");
    return name;
  }

  [[nodiscard]] Mapping mapping() const override { return rules(false); }

  [[nodiscard]] Mapping mapping_to(sl::TensorFiles const& files) const override {
    return rules(std::ranges::any_of(files.tensors(), [](sl::StoredTensor const& tensor) {
      return tensor.name.ends_with(".experts.gate_up_proj");
    }));
  }

 private:
  void settle_experts() {
    if (experts_per_token_ > experts_) {
      throw sl::UsageError("--experts-per-token ", experts_per_token_, " is more than the model's ",
                           experts_, " experts. Give at least that many with --experts.");
    }
    if (experts_ == 0) return;
    config.experts = experts_;
    config.experts_per_token = experts_per_token_ > 0 ? experts_per_token_ : std::min(experts_, 2);
  }

  [[nodiscard]] Mapping rules(bool keeps_experts_stacked) const {
    return [this, keeps_experts_stacked](sl::Listing& tensors) {
      Index const queries = Index{config.heads} * config.head_width;
      tensors.split("{m}.qkv_proj.{t}", 0,
                    {{"{m}.q_proj.{t}", queries}, "{m}.k_proj.{t}", "{m}.v_proj.{t}"});
      if (config.experts == 0)
        return tensors.split("{m}.gate_up_proj.{t}", 0, {"{m}.gate_proj.{t}", "{m}.up_proj.{t}"});
      tensors.rename("{m}.mlp.{t}", "{m}.block_sparse_moe.{t}");
      if (keeps_experts_stacked) return;
      tensors.split("{m}.gate_up_proj", 1, {"{m}.w1", "{m}.w3"});
      tensors.rename("{m}.down_proj", "{m}.w2");
      tensors.unstack("{m}.experts.{w}", 0, "{m}.experts.{number}.{w}.weight");
    };
  }

  int experts_ = 0;
  int experts_per_token_ = 0;
  int kv_heads_ = 0;
  int head_width_ = 0;
  int inner_width_ = 0;
};

}  // namespace lm::llama
