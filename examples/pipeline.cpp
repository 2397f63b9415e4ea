// A stack of five layers learns to halve its input, on a pipeline of 2 ranks by 2 data ranks. It
// gets one rank's losses under a stock schedule, and under one of its own.

#include <shardlib/comm/launch.hpp>
#include <shardlib/train/trainer.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

using sl::Index;

constexpr int layers = 5;
constexpr int stages = 4;
constexpr Index width = 8;
using Row = std::array<float, width>;

sl::Range layers_of(int stage) { return sl::even_share(layers, stage, stages); }

sl::Model<> declare() {
  sl::Model model;  // every rank declares all of it
  for (int stage = 0; stage < stages; ++stage) {
    for (Index layer = layers_of(stage).begin; layer < layers_of(stage).end; ++layer) {
      std::string const name = "h." + std::to_string(layer);
      model.add(name + ".gain", {width}, sl::init::Normal{1, 0.1});
      model.mark(name, "Layer");
      model.place(name, sl::At{"pipeline", stage});
    }
  }
  return model;
}

/// A micro-batch is one row. Each layer multiplies it by its gains.
struct Engine {
  static Row sample(sl::Batch const& batch) {
    Row row{};
    for (Index i = 0; i < width; ++i) row[i] = sl::RandomKey{0, "x"}.uniform(batch.samples[0] + i);
    return row;
  }

  sl::MicroBatch forward(sl::Batch const& batch) {
    sl::StageWork const& work = batch.work;
    Row x = sample(batch);
    if (work.stage > 0) std::ranges::copy(work.input.as<float>(), x.begin());
    for (Index layer = layers_of(work.stage).begin; layer < layers_of(work.stage).end; ++layer) {
      inputs[layer][work.slot] = x;
      sl::TensorId const gain{static_cast<std::size_t>(layer)};
      fsdp.forward(fsdp.unit_of(gain), {}, [&](auto weights) {
        for (Index i = 0; i < width; ++i) x[i] *= weights[gain][i];
      });
    }
    if (work.stage + 1 < stages) {
      std::ranges::copy(x, work.output.as<float>().begin());
      return {.weight = 1};
    }
    loss = 0;
    for (Index i = 0; i < width; ++i) {
      float const error = errors[work.slot][i] = x[i] - sample(batch)[i] / 2;
      loss += error * error / 2;
    }
    return {.weight = 1, .loss = &loss};
  }

  void backward(sl::Batch const& batch) {
    sl::StageWork const& work = batch.work;
    Row dx{};
    if (work.stage + 1 == stages) dx = errors[work.slot];
    if (work.stage + 1 < stages) std::ranges::copy(work.output_gradient.as<float>(), dx.begin());
    for (Index layer = layers_of(work.stage).end; layer-- > layers_of(work.stage).begin;) {
      sl::TensorId const gain{static_cast<std::size_t>(layer)};
      fsdp.backward(fsdp.unit_of(gain), {}, [&](auto weights, auto gradients) {
        for (Index i = 0; i < width; ++i) {
          gradients[gain][i] = dx[i] * inputs[layer][work.slot][i];
          dx[i] *= weights[gain][i];
        }
      });
    }
    if (work.stage > 0) std::ranges::copy(dx, work.input_gradient.as<float>().begin());
  }

  void make_room(sl::PipelineSchedule const& schedule) {
    for (int stage = 0; stage < stages; ++stage) {
      if (!fsdp.has_stage(stage)) continue;
      for (Index layer = layers_of(stage).begin; layer < layers_of(stage).end; ++layer)
        inputs[layer].resize(schedule.slots(stage));
    }
    errors.resize(schedule.slots(stages - 1));
  }

  sl::FullySharded<>& fsdp;
  // What a backward needs is kept by slot.
  std::array<std::vector<Row>, layers> inputs{};
  std::vector<Row> errors{};
  float loss = 0;
};

/// Each micro-batch goes all the way and back before the next begins.
sl::PipelineSchedule one_at_a_time(sl::PipelineShape const& shape) {
  sl::PipelineActions actions(shape.places);
  for (Index i = 0; i < shape.micro_batches; ++i) {
    for (int stage = 0; stage < shape.stages; ++stage)
      actions[stage % shape.places].push_back({sl::Pass::forward, stage, i});
    for (int stage = shape.stages - 1; stage >= 0; --stage)
      actions[stage % shape.places].push_back({sl::Pass::backward, stage, i});
  }
  return {shape, actions};
}

std::vector<double> train(sl::Group<>& world, int places, sl::TrainerOptions const& options) {
  sl::Mesh const mesh{world, {{"pipeline", places}, {"data", world.size() / places}}};
  sl::FullySharded fsdp{mesh, declare(), sl::wrap::ByKind{"Layer"}};
  Engine engine{fsdp};
  sl::Passes const passes{.forward = [&](sl::Batch const& batch) { return engine.forward(batch); },
                          .backward = [&](sl::Batch const& batch) { engine.backward(batch); },
                          .by_stage = sl::ByStage{.capacity = sizeof(Row)}};
  sl::Sampler sampler{200};
  sl::Trainer trainer{fsdp, sampler, passes, options};
  engine.make_room(trainer.pipeline()->schedule());
  return trainer.train();
}

int main() {
  sl::TrainerOptions options{.global_batch = 7, .lr = 0.02};
  std::vector<double> alone;
  sl::launch(1, [&](sl::Group<>& world) { alone = train(world, 1, options); });
  for (auto const make : {sl::interleaved_one_f_one_b, one_at_a_time}) {
    options.pipeline_schedule = make;
    sl::PipelineTiming const timing =
        sl::simulate(make({.places = 2, .stages = stages, .micro_batches = 4}));
    sl::launch(4, [&](sl::Group<>& world) {
      std::vector<double> const losses = train(world, 2, options);
      if (world.rank() != 0) return;
      std::printf("idle for %.0f of %.0f, the loss fell from %.2f to %.2f, %s\n", timing.idle[0],
                  timing.duration, losses.front(), losses.back(),
                  losses == alone ? "as on one rank" : "but one rank's differs");
    });
  }
}
