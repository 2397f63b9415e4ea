#include <cmath>
#include <string>

#include "gpt/model/tensors.hpp"

namespace lm::gpt {
namespace {

constexpr double weight_deviation = 0.02;

struct Declarer {
  sl::Model<>& model;
  Config const& config;
  bool is_loaded;

  [[nodiscard]] sl::TensorId matrix(std::string const& name, Index rows, Index columns,
                                    double deviation = weight_deviation) const {
    return is_loaded ? model.add(name, {rows, columns}, sl::init::Empty{})
                     : model.add(name, {rows, columns}, sl::init::Normal{0, deviation});
  }

  [[nodiscard]] Layer linear(std::string const& name, Index inputs, Index outputs,
                             double deviation = weight_deviation) const {
    return {matrix(name + ".weight", inputs, outputs, deviation),
            model.add(name + ".bias", {outputs}, sl::init::Zeros{})};
  }

  [[nodiscard]] Layer norm(std::string const& name) const {
    return {model.add(name + ".weight", {config.width}, sl::init::Ones{}),
            model.add(name + ".bias", {config.width}, sl::init::Zeros{})};
  }

  [[nodiscard]] Block block(std::string const& name) const {
    // Each block adds to the residual stream twice, and the sum should not grow with depth.
    double const residual_deviation = weight_deviation / std::sqrt(2.0 * config.layers);
    Index const width = config.width;
    model.mark(name, block_kind);
    return {norm(name + ".ln_1"),
            linear(name + ".attn.c_attn", width, 3 * width),
            linear(name + ".attn.c_proj", width, width, residual_deviation),
            norm(name + ".ln_2"),
            linear(name + ".mlp.c_fc", width, config.inner_width),
            linear(name + ".mlp.c_proj", config.inner_width, width, residual_deviation)};
  }
};

}  // namespace

Tensors::Tensors(Config const& config, bool is_loaded) {
  Declarer const declare{model, config, is_loaded};
  std::string const root{prefix};
  token_embedding = declare.matrix(root + "wte.weight", config.vocabulary, config.width);
  position_embedding = declare.matrix(root + "wpe.weight", config.positions, config.width);
  for (int layer = 0; layer < config.layers; ++layer) {
    blocks.push_back(declare.block(std::string{block_prefix} + std::to_string(layer)));
  }
  final_norm = declare.norm(root + "ln_f");
  output = config.tied ? model.tie("lm_head.weight", token_embedding)
                       : declare.matrix("lm_head.weight", config.vocabulary, config.width);
}

}  // namespace lm::gpt
