#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/tensor/mesh_layout.hpp>

namespace lm {

/// How a model is cut for a pipeline. The first stage also has the embedding, and the last the
/// head. With too few layers the last has only the head, and then the first only the embedding.
class Stages {
 public:
  /// @throws sl::UsageError if a stage would have nothing.
  Stages(int layers, int count) : layers_{layers}, count_{count} {
    if (count <= layers + 2) return;
    throw sl::UsageError("the model's ", layers, " layers, its embedding and its head cannot fill ",
                         count, " stages. Lower --pipeline or --pipeline-chunks.");
  }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int last() const { return count_ - 1; }

  [[nodiscard]] sl::Range layers_of(int stage) const {
    if (count_ < layers_ + 2) return sl::even_share(layers_, stage, count_);
    return stage == 0 ? sl::Range{0, 0} : sl::even_share(layers_, stage - 1, count_ - 1);
  }

 private:
  int layers_;
  int count_;
};

}  // namespace lm
