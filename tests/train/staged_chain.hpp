#pragma once

#include <shardlib/train/trainer.hpp>

#include <array>
#include <functional>
#include <string>

#include "support/mesh_engine.hpp"

namespace test {

/// One pass of a `Chain`'s link over one column. A link multiplies each token by its weights.
struct ChainLink {
  static constexpr Index width = 5;

  Index tokens;
  Index key;
  float const* weights;
  /// Null at the first link, which makes its input up from the key.
  float const* x;
  /// The forward writes the output here, and the backward the input's gradient.
  float* result;
  float* gradient = nullptr;
  /// Null at the last link, whose output's gradient is that of the loss.
  float const* dy = nullptr;
  float const* scale = nullptr;

  SHARDLIB_HOST_DEVICE void operator()(Index column) const {
    for (Index i = column; i < tokens * width; i += width) {
      float const input = x != nullptr ? x[i] : toy_data(key, i);
      float const y = input * weights[column];
      if (gradient == nullptr) {
        result[i] = y;
        continue;
      }
      float const d = dy != nullptr ? dy[i] : 2 * y * *scale / static_cast<float>(tokens);
      gradient[column] += d * input;
      result[i] = d * weights[column];
    }
  }
};

struct ChainLoss {
  Index tokens;
  float const* y;
  float* loss;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    *loss = 0;
    for (Index i = 0; i < tokens * ChainLink::width; ++i)
      *loss += y[i] * y[i] / static_cast<float>(tokens);
  }
};

/// A table, five layers and the same table again, under a trainer. Micro-batches differ in their
/// tokens, and an epoch ends with a short step and a short micro-batch.
struct Chain {
  static constexpr int links = 7;
  static constexpr Index room = 6 * ChainLink::width;
  static constexpr Index slots = 8;

  static int stage_of(int link, int stages) { return link * stages / links; }
  static sl::TensorId id_of(int link) { return {static_cast<std::size_t>(link % (links - 1))}; }

  /// Grains make one rank add the table's two uses as two ranks do.
  static sl::Model<> model(int stages, bool has_grains) {
    sl::Model made;
    if (has_grains) made.cut_into_grains("tensor", 1);
    for (int link = 0; link < links; ++link) {
      std::string const name = "h." + std::to_string(link);
      if (link < links - 1) made.add(name + ".w", {ChainLink::width}, sl::init::Normal{1, 0.2});
      if (id_of(link).index > 0) made.mark(name, "Block");
      if (stages > 1) made.place(id_of(link), sl::At{"pipeline", stage_of(link, stages)});
    }
    return made;
  }

  static sl::TrainerOptions with(sl::TrainerOptions options) {
    options.global_batch = 10;
    options.clip = {0.5};
    options.lr = 0.05;
    options.total_steps = 4;
    return options;
  }

  /// With `padding`, every message has that many bytes.
  Chain(Group const& group, int places, int count, sl::TrainerOptions const& options = {},
        std::size_t padding = 0)
      : world{group},
        stages{count},
        fsdp{Mesh{world, {{"pipeline", places}, {"data", world.size() / places}, {"tensor", 1}}},
             model(stages, stages > 1 && !options.no_sync), sl::wrap::ByKind{"Block"}},
        trainer{fsdp, sampler, passes(padding), with(options)} {}

  static Index tokens_of(sl::Batch const& batch) {
    Index tokens = 0;
    for (Index const sample : batch.samples) tokens += 1 + sample % 3;
    return tokens;
  }

  sl::Passes passes(std::size_t padding = 0) {
    auto const bytes = [](sl::Batch const& batch, int /*boundary*/, sl::Pass /*pass*/) {
      return tokens_of(batch) * ChainLink::width * sizeof(float);
    };
    return {.forward = [this](sl::Batch const& batch) { return forward(batch); },
            .backward = [this](sl::Batch const& batch) { backward(batch); },
            .by_stage = padding > 0 ? sl::ByStage{padding} : sl::ByStage{room * 4, bytes}};
  }

  /// The input of a link, or its gradient. At the edges of a stage, those are the end of a message.
  [[nodiscard]] float* array(int link, sl::Batch const& batch, sl::StageMessage before,
                             sl::StageMessage after, Index slot) const {
    bool const is_before = link > 0 && stage_of(link - 1, stages) != batch.work.stage;
    bool const is_after = link < links && stage_of(link, stages) != batch.work.stage;
    if (!is_before && !is_after) return memory.data() + (link * (slots + 1) + slot) * room;
    return (is_before ? before : after)
        .as<float>()
        .last(tokens_of(batch) * ChainLink::width)
        .data();
  }
  [[nodiscard]] float* x(int link, sl::Batch const& batch) const {
    return array(link, batch, batch.work.input, batch.work.output, batch.work.slot);
  }
  [[nodiscard]] float* dx(int link, sl::Batch const& batch) const {
    return array(link, batch, batch.work.input_gradient, batch.work.output_gradient, slots);
  }

  /// Visits the stage's links, inside the root if the stage has the table.
  void visit(sl::Batch const& batch, sl::Pass pass) {
    auto const hold = [&](sl::Unit unit, std::function<void(int)> const& inside, int link) {
      if (pass == sl::Pass::forward) {
        return fsdp.forward(unit, world.stream(), [&](auto weights) {
          held[id_of(link).index] = {weights[id_of(link)].data(), nullptr};
          inside(link);
        });
      }
      fsdp.backward(unit, world.stream(), [&](auto weights, auto gradients) {
        held[id_of(link).index] = {weights[id_of(link)].data(), gradients[id_of(link)].data()};
        inside(link);
      });
    };
    auto const compute = [&](int link) {
      auto const [weights, gradient] = held[id_of(link).index];
      sl::for_each(
          world.stream(), ChainLink::width,
          ChainLink{tokens_of(batch), batch.samples[0], weights,
                    link > 0 ? x(link, batch) : nullptr,
                    gradient != nullptr ? dx(link, batch) : x(link + 1, batch), gradient,
                    gradient != nullptr && link + 1 < links ? dx(link + 1, batch) : nullptr,
                    batch.loss_scale != nullptr ? batch.loss_scale : one.data()});
    };
    auto const all = [&](int /*table*/) {
      for (int i = 0; i < links; ++i) {
        int const link = pass == sl::Pass::forward ? i : links - 1 - i;
        if (stage_of(link, stages) != batch.work.stage) continue;
        id_of(link).index == 0 ? compute(link) : hold(fsdp.unit_of(id_of(link)), compute, link);
      }
    };
    fsdp.has_stage(sl::Unit{}, batch.work.stage) ? hold({}, all, 0) : all(0);
  }

  sl::MicroBatch forward(sl::Batch const& batch) {
    visit(batch, sl::Pass::forward);
    tamper(batch, sl::Pass::forward);
    Index const tokens = tokens_of(batch);
    // One micro-batch in a while has no weight.
    float const weight = batch.number == 2 && batch.step == 1 ? 0 : static_cast<float>(tokens);
    if (batch.work.stage + 1 < stages) return {weight};
    sl::for_each(world.stream(), 1, ChainLoss{tokens, x(links, batch), loss.data()});
    return {weight, loss.data()};
  }

  void backward(sl::Batch const& batch) {
    tamper(batch, sl::Pass::backward);
    visit(batch, sl::Pass::backward);
  }

  Group world;
  int stages;
  std::function<void(sl::Batch const&, sl::Pass)> tamper = [](sl::Batch const&, sl::Pass) {};
  std::array<std::pair<float const*, float*>, links> held{};
  sl::Buffer<float, Place> memory{(links + 1) * (slots + 1) * room, world.stream()};
  sl::Buffer<float, Place> loss{1, world.stream()};
  sl::Buffer<float, Place> one = upload(world, std::vector{1.0F});
  sl::FullySharded<ExactFp32, Place> fsdp;
  sl::Sampler sampler{23, {.micro_batch = 2}};
  sl::Trainer<Place> trainer;
};

}  // namespace test
