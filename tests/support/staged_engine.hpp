#pragma once

#include <array>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "support/mesh_engine.hpp"

// An engine for meshes with stages, experts and grains. It moves no activations. Each gradient
// follows from the weight, the micro-batch, the stage and the element's place in the whole tensor,
// and its sums round, so that their order shows.

namespace test {

/// The sizes of the axes "pipeline", "data", "expert" and "tensor".
using Degrees = std::array<int, 4>;

inline int ranks_of(Degrees const& of) { return of[0] * of[1] * of[2] * of[3]; }

inline Mesh mesh_with(Group const& world, Degrees const& of) {
  return {world, {{"pipeline", of[0]}, {"data", of[1]}, {"expert", of[2]}, {"tensor", of[3]}}};
}

/// Five blocks of three experts. The first and the last stage share the embedding.
inline sl::Model<> staged_model(int stages, int grains = 0) {
  sl::init::Normal const normal{0, 0.5};
  sl::Model model;
  if (grains > 0) model.cut_into_grains("tensor", grains);
  model.place(model.add("embedding", {211, 3}, normal), sl::Split{"tensor", 0});
  model.tie("head.weight", {0});
  model.add("head.scalar", {}, normal);
  model.add("head.norm", {70}, normal);
  model.place("embedding", sl::At{"pipeline", 0});
  model.place("head", sl::At{"pipeline", stages - 1});
  for (int layer = 0; layer < 5; ++layer) {
    std::string const block = "h." + std::to_string(layer);
    model.mark(block, "Block");
    model.add(block + ".norm", {70}, normal);
    model.place(
        model.add(block + ".qkv", {40, 7}, normal),
        sl::Split{"tensor", 0, {24, sl::Segment::repeated(8), sl::Segment::repeated(8)}, 4});
    model.place(model.add(block + ".experts.up", {3, 10, 9}, normal),
                sl::Split{"tensor", 1, {5, 5}});
    model.place(model.add(block + ".experts.down", {3, 9, 11}, normal), sl::Split{"tensor", 2});
    model.add(block + ".experts.bias", {3, 5}, normal);
    model.freeze(model.add(block + ".experts.base", {3, 7}, normal));
    model.place(block + ".experts", sl::Split{"expert", 0});
    model.place(block, sl::At{"pipeline", layer * stages / 5});
  }
  return model;
}

/// One micro-batch's sum over its tokens, for an element that a stage uses.
inline float staged_gradient(float weight, int micro_batch, bool is_last_stage, Index place) {
  return toy_weight(micro_batch) *
         (weight / 3 + toy_data(micro_batch + (is_last_stage ? 7 : 0), place) / 7);
}

class StagedEngine {
 public:
  StagedEngine(Mesh const& on, sl::Model<> declared, sl::ShardingOptions const& options = {})
      : mesh{on},
        model{std::move(declared)},
        fsdp{mesh, model, sl::wrap::ByKind{"Block"}, with_sums(options)},
        stream{mesh.world().stream()} {}

  static sl::ShardingOptions with_sums(sl::ShardingOptions options) {
    options.gives_sums = true;
    return options;
  }

  /// The passes of the micro-batches from `first` to `end`, stage after stage. The loss of each is
  /// its number.
  void passes(int first = 0, int end = 5) {
    Group const& data = fsdp.data_group();
    // Ranks may be in another order than in the mesh, so they tell each other.
    std::vector<int> const sources = mesh.along("expert").host().all_gather("ranks", data.rank());
    for (int stage = fsdp.stages() - 1; stage >= 0; --stage) {
      for (int start = first; fsdp.has_stage(stage) && start < end; start += data.size()) {
        int const own = start + data.rank();
        if (own >= end && !fsdp.has_experts()) {
          fsdp.idle(stage, sl::Pass::backward, stream);
          continue;
        }
        std::vector<int> batches;
        for (int const source : sources)
          batches.push_back(start + source < end ? start + source : -1);
        backward(stage, own < end ? own : -1, batches);
      }
    }
  }

  Mesh mesh;
  sl::Model<> model;
  sl::FullySharded<ExactFp32, Place> fsdp;
  Stream stream;

 private:
  using Weights = sl::UnitView<float const>;
  using Gradients = sl::UnitView<float>;

  /// A micro-batch of -1 is none. `batches` are those along the expert axis.
  void backward(int stage, int own, std::vector<int> const& batches) {
    float const weight = own < 0 ? 0 : toy_weight(own);
    auto const loss = upload(mesh.world(), std::vector{weight * static_cast<float>(own)});
    bool const is_last = stage == fsdp.stages() - 1;
    fsdp.begin_backward_pass(stage, {weight, is_last ? loss.data() : nullptr}, stream);
    for (sl::Unit next{fsdp.unit_count()}; next.index-- > 0;) {
      if (!fsdp.has_stage(next, stage)) continue;
      fsdp.backward(next, stream, [&](Weights weights, Gradients gradients) {
        for (sl::TensorId id{0}; id.index != model.tensors().size(); ++id.index) {
          if (gradients.has(id)) write(id, weights, gradients, is_last, own, batches);
        }
      });
    }
  }

  void write(sl::TensorId id, Weights weights, Gradients gradients, bool is_last, int own,
             std::vector<int> const& batches) const {
    bool const is_cut =
        model.grains() > 0 && sl::detail::split_along(model.layouts_of(id), "tensor");
    Index const grains = is_cut ? sl::even_share(model.grains(), mesh.coordinate("tensor"),
                                                 mesh.along("tensor").size())
                                      .size()
                                : 1;
    for (Index grain = 0; grain < grains; ++grain) {
      sl::LocalTensor const& local = fsdp.local(id, grain);
      auto const fill = [&](auto from, auto to, Index start, std::vector<int> const& of) {
        std::vector<float> values = download(mesh.world(), from);
        for (Index at = start; float& value : values) {
          Index const place = local.global_index(model[id].shape, at++);
          float sum = 0;
          // The embedding's two uses differ, and no other tensor's may depend on its stage.
          for (int const batch : of)
            sum += batch < 0 ? 0 : staged_gradient(value, batch, is_last && id.index == 0, place);
          value = sum;
        }
        upload(mesh.world(), to.data(), values);
      };
      if (!sl::detail::split_along(model.layouts_of(id), "expert")) {
        fill(weights.grain(id, grain), gradients.grain(id, grain), 0, {own});
        continue;
      }
      for (Index e = 0; e < local.shape[0]; ++e) {
        for (int source = 0; source < fsdp.gradient_sources(); ++source) {
          auto const expert = weights.expert(id, e, grain);
          fill(expert, gradients.expert(id, e, grain, source), e * expert.size(),
               model.grains() > 0 ? std::vector{batches.data()[source]} : batches);
        }
      }
    }
  }
};

}  // namespace test
