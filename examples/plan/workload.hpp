#pragma once

#include <shardlib/parallel/grains.hpp>
#include <shardlib/parallel/pipeline_plan.hpp>
#include <shardlib/parallel/pipeline_simulation.hpp>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "llama/model/activations.hpp"
#include "plan/request.hpp"

// What the ranks of a mesh hold and compute in a step, whatever the strategy and the dtypes.

namespace plan {

/// The first rank of one place in the pipeline. No other rank there has more of anything.
struct Place {
  int index = 0;
  /// The elements that it computes with, before they are sharded.
  double dense = 0, experts = 0;
  /// The multiplications of a forward pass, for each token.
  double products = 0;
  Index layers = 0, expert_layers = 0;
  /// How many of the embedding and the head it has.
  int ends = 0;
  /// As in `lm::PassShape`.
  std::vector<int> slots{};
  /// The activations that are counted, by the size of the parameters' dtype.
  std::map<std::size_t, double> activations{};

  [[nodiscard]] int live_micro_batches() const { return std::reduce(slots.begin(), slots.end()); }
};

struct Workload {
  sl::Model<> const* model = nullptr;
  std::vector<sl::UnitSpec> units{};
  /// Of a micro-batch, and of the step.
  Index pass_tokens = 0;
  double tokens = 0;
  /// The micro-batches of one data rank.
  Index rounds = 1;
  /// Of one message between two stages.
  Index boundary_bytes = 0;
  std::optional<sl::PipelineSchedule> schedule{};
  std::vector<Place> places{};
  /// The indices of those that may hold most or take longest.
  std::vector<int> distinct{};
  /// The mean rank's share of the products, over the busiest rank's.
  double balance = 1;
  /// The share of a step in which even the busiest rank waits for the pipeline.
  double idle = 0;
};

/// What a tensor's layouts say.
struct Placement {
  Placement(sl::ModelInfo const& model, sl::TensorId id) {
    for (sl::AxisLayout const& layout : model.layouts_of(id)) {
      if (auto const* const split = std::get_if<sl::Split>(&layout))
        (split->axis == lm::expert_axis ? is_expert : is_split) = true;
      if (auto const* const at = std::get_if<sl::At>(&layout)) {
        first_stage = std::min(first_stage.value_or(at->stage), at->stage);
        last_stage = std::max(last_stage, at->stage);
      }
    }
  }

  /// They differ for a tied tensor.
  std::optional<int> first_stage;
  int last_stage = 0;
  bool is_expert = false;
  bool is_split = false;
};

/// Fills in the places' elements. It returns each stage's products, and then the whole model's.
inline std::pair<std::vector<double>, double> share_tensors(Workload& work, Shapes const& shapes,
                                                            Mesh const& mesh) {
  sl::ModelInfo const& model = *work.model;
  sl::MeshShape const shape = mesh.shape();
  Index const grains = sl::HeldGrains{mesh.grains, 0, mesh.tensor}.size();
  lm::llama::Config const config = shapes.decoder ? shapes.decoder->config : lm::llama::Config{};
  // Looking a token up takes no products.
  auto const lookup = config.tied ? std::nullopt : model.find("model.embed_tokens.weight");
  std::vector<double> by_stage(model.stages());
  double whole = 0;
  for (sl::TensorId id{0}; id.index < model.tensors().size(); ++id.index) {
    Placement const lies{model, id};
    Place& first = work.places[lies.first_stage.value_or(0) % mesh.pipeline];
    Place& last = work.places[lies.last_stage % mesh.pipeline];
    double elements = 0;
    for (Index grain = 0; grain < (lies.is_split ? grains : 1); ++grain)
      elements +=
          real(model.local(id, shape, last.index * mesh.ranks_of_place(), grain).shape.numel());
    (lies.is_expert ? last.experts : last.dense) += elements;
    if (&first != &last) first.dense += elements;
    if (id == lookup) continue;
    double const use = lies.is_expert ? real(config.experts_per_token) / config.experts : 1;
    // An expert gets tokens from every rank of its line.
    double const products = elements * use * (lies.is_expert ? mesh.expert : 1);
    last.products += products;
    by_stage[lies.last_stage] += products;
    whole += real(model[id].shape.numel()) * use;
  }
  return {by_stage, whole};
}

/// Fills in the places' layers and live micro-batches, and the idle share.
inline void run_schedule(Workload& work, Decoder const& decoder, Mesh const& mesh,
                         std::vector<double> const& stage_products) {
  constexpr Index max_passes = 1 << 18;
  lm::Stages const stages = decoder.stages_on(mesh);
  Index const rounds = mesh.pipeline > 1 ? work.rounds : 1;
  if (rounds * stages.count() > max_passes) {
    throw sl::UsageError("a step's ", rounds, " micro-batches on ", stages.count(),
                         " stages are too many to simulate. Use a smaller batch.");
  }
  sl::PipelineSchedule const& schedule = work.schedule.emplace(
      lm::schedule_for(mesh.schedule, {mesh.pipeline, stages.count(), rounds}));
  for (Place& place : work.places) {
    place.slots.resize(stages.count());
    for (int stage = place.index; stage < stages.count(); stage += mesh.pipeline) {
      sl::Range const layers = stages.layers_of(stage);
      place.slots[stage] = schedule.slots(stage);
      place.layers += layers.size();
      for (Index layer = layers.begin; layer < layers.end; ++layer)
        place.expert_layers += decoder.has_experts_in(layer) ? 1 : 0;
      place.ends += (stage == 0 ? 1 : 0) + (stage == stages.last() ? 1 : 0);
    }
  }
  if (mesh.pipeline == 1) return;
  sl::PipelineTiming const timing = sl::simulate(schedule, {.stage_factors = stage_products});
  work.idle = std::ranges::min(timing.idle) / timing.duration;
}

/// Without batches, only the dispatcher's buffers are known.
inline double activation_bytes(Request const& request, Mesh const& mesh, Place const& place,
                               sl::DType dtype) {
  if (!request.shapes.decoder) return 0;
  Decoder const& decoder = *request.shapes.decoder;
  lm::llama::Config const& model = decoder.config;
  lm::PassShape const pass = request.pass_on(mesh, place.slots);
  if (request.batches && !decoder.deepseek)
    return real(lm::llama::activation_bytes(model, dtype, pass));
  double const bytes =
      request.batches && decoder.deepseek ? kept_bytes(*decoder.deepseek, dtype, pass) : 0;
  if (place.expert_layers == 0) return bytes;
  Index const tokens = pass.samples * pass.positions;
  return bytes + real(sl::dispatcher_bytes({.experts = model.experts,
                                            .top_k = model.experts_per_token,
                                            .width = model.width,
                                            .max_tokens = tokens,
                                            .capacity = tokens * model.experts_per_token,
                                            .dtype = dtype},
                                           mesh.expert));
}

/// Of places that are alike, the first has the most micro-batches alive, and stands for them all.
inline void choose_places(Workload& work, Request const& request, Mesh const& mesh) {
  for (Place& place : work.places) {
    auto const is_alike = [&](int index) {
      Place const& other = work.places[index];
      return other.dense == place.dense && other.experts == place.experts &&
             other.ends == place.ends;
    };
    if (std::ranges::any_of(work.distinct, is_alike)) continue;
    work.distinct.push_back(place.index);
    bool const has_runner = work.schedule && work.schedule->shape().stages > 1;
    double const messages =
        has_runner ? real(sl::pipeline_bytes(*work.schedule, place.index, work.boundary_bytes)) : 0;
    for (sl::DType const dtype : {sl::DType::float32, sl::DType::bfloat16})
      place.activations[size_of(dtype)] = messages + activation_bytes(request, mesh, place, dtype);
  }
}

/// @throws sl::UsageError if the model cannot lie on that mesh.
inline Workload workload_of(Request const& request, Mesh const& mesh) {
  std::optional<Decoder> const& decoder = request.shapes.decoder;
  Workload work{.model = &request.shapes.whole,
                .pass_tokens = request.pass_tokens(mesh),
                .tokens = request.step_tokens(mesh)};
  work.rounds =
      static_cast<Index>(std::ceil(work.tokens / real(work.pass_tokens) / mesh.data_ranks()));
  if (decoder) {
    decoder->require(mesh);
    work.model =
        &decoder->placed(mesh.sequence_parallel, decoder->stages_on(mesh).count(), mesh.grains);
    sl::HeldGrains const own{mesh.grains, 0, mesh.sequence_parallel ? mesh.tensor : 1};
    work.boundary_bytes = own.share(work.pass_tokens).size() * decoder->config.width * 4;
  }
  sl::ShardingConfig wrapping = request.flagged.sharding;
  if (work.model->marks().empty()) wrapping.wrap = sl::WrapKind::none;
  work.units = wrapping.units(*work.model);
  for (int place = 0; place < mesh.pipeline; ++place) work.places.push_back({place});
  auto const [by_stage, whole] = share_tensors(work, request.shapes, mesh);
  if (decoder) run_schedule(work, *decoder, mesh, by_stage);
  choose_places(work, request, mesh);
  double const busiest = std::ranges::max(work.places, {}, &Place::products).products;
  work.balance = work.tokens * whole / mesh.cluster.ranks() /
                 (real(work.rounds) * real(work.pass_tokens) * busiest);
  return work;
}

}  // namespace plan
