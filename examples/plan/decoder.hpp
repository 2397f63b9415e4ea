#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "llama/model/tensors.hpp"
#include "lm/model/stages.hpp"
#include "plan/deepseek.hpp"
#include "plan/mesh.hpp"

namespace plan {

/// A model whose layers, experts and tensors can be shared out over a mesh.
class Decoder {
 public:
  /// From a config.json of one of train_llama's families.
  explicit Decoder(std::filesystem::path const& file) : config{lm::llama::read_sizes(file)} {
    try {
      config = lm::llama::read_config(file);
    } catch (sl::FileError const& error) {
      refusal = error.message();
    }
  }

  explicit Decoder(DeepSeek const& sizes)
      : config{sizes}, deepseek{sizes}, refusal{"it has DeepSeek-V3's architecture."} {}

  /// @throws sl::UsageError if the model cannot be cut as the mesh asks.
  void require(Mesh const& mesh) const {
    if (mesh.expert > std::max(config.experts, 1)) {
      throw sl::UsageError("an expert axis of ", mesh.expert, " is more than the model's ",
                           config.experts, " experts. Lower --expert.");
    }
    if (mesh.expert_capacity > 0 && config.experts == 0)
      throw sl::UsageError("--expert-capacity is for a model with experts. Leave it out.");
    if (mesh.grains > 0 && deepseek)
      throw sl::UsageError("--grains is for a model that train_llama runs. Leave it out.");
    if (mesh.grains > 0 && mesh.tensor > mesh.grains) {
      throw sl::UsageError("a tensor axis of ", mesh.tensor, " is more than the ", mesh.grains,
                           " grains. Lower --tensor, or raise --grains.");
    }
    lm::llama::require_grains(config, mesh.grains);
    lm::llama::require_degree(config, mesh.tensor);
  }

  /// Under grains, the two uses of a tied tensor have stages of their own even on one rank.
  [[nodiscard]] lm::Stages stages_on(Mesh const& mesh) const {
    int const on_one_rank = config.tied && mesh.grains > 0 ? 2 : 1;
    return {config.layers, mesh.pipeline > 1 ? mesh.pipeline * mesh.chunks : on_one_rank};
  }

  [[nodiscard]] bool has_experts_in(Index layer) const {
    return config.experts > 0 && layer >= (deepseek ? deepseek->dense_layers : 0);
  }

  /// It lasts as long as this object.
  [[nodiscard]] sl::Model<> const& placed(bool sequence_parallel = false, int stages = 1,
                                          int grains = 0) const {
    std::tuple const key{sequence_parallel, stages, grains};
    if (auto const found = models_.find(key); found != models_.end()) return found->second;
    if (deepseek) return models_[key] = DeepSeekTensors{*deepseek, sequence_parallel, stages}.model;
    lm::llama::Tensors tensors{config, true};
    tensors.place(sequence_parallel, stages, grains);
    return models_[key] = std::move(tensors.model);
  }

  lm::llama::Config config;
  std::optional<DeepSeek> deepseek;
  /// Why train_llama cannot run it.
  std::optional<std::string> refusal;

 private:
  mutable std::map<std::tuple<bool, int, int>, sl::Model<>> models_;
};

}  // namespace plan
