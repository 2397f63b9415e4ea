// Trains a low-rank adapter over a frozen matrix of int8 codes, and saves the adapter alone.

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>

#include <array>
#include <cstdint>
#include <cstdio>

constexpr sl::Index width = 12;

/// Stands in for a download: it writes a quantised matrix, with a scale for each row.
void publish_base(sl::Group<>& world, std::filesystem::path const& folder) {
  sl::Model model;
  model.add_frozen<std::int8_t>("fc.codes", {width, width}, sl::init::Uniform{-127, 127});
  model.add_frozen<float>("fc.scales", {width}, sl::init::Full{0.01});
  sl::FullySharded base{world, model, sl::wrap::None{}};
  sl::export_weights(world, folder / "base", base);
}

void fine_tune(sl::Group<>& world, std::filesystem::path const& folder) {
  sl::Model model;
  auto const codes = model.add_frozen<std::int8_t>("fc.codes", {width, width});
  auto const scales = model.add_frozen<float>("fc.scales", {width});
  auto const down = model.add("fc.lora_A", {1, width}, sl::init::Normal{0, 0.1});
  auto const up = model.add("fc.lora_B", {width, 1}, sl::init::Zeros{});

  sl::FullySharded fsdp{world, model, sl::wrap::None{}};
  sl::load(world, folder / "base", fsdp,
           {.drop = [](std::string const& name) { return name.find(".lora_") != name.npos; }});
  sl::AdamW adamw{fsdp, {.lr = 0.02, .weight_decay = 0}};  // it has state for the adapter alone

  sl::RandomKey const data{0, "data"};
  double loss = 0;
  for (sl::Index step = 0; step < 400; ++step) {
    std::array<float, width> x{};
    for (sl::Index i = (step * world.size() + world.rank()) * width; float& each : x)
      each = data.normal(i++);
    std::array<float, width> error{};
    float hidden = 0;
    float own_loss = 0;
    fsdp.forward(fsdp.root(), world.stream(), [&](auto weights) {
      auto const base_times_x = [&](sl::Index row) {
        sl::TensorView<std::int8_t const> const matrix = weights[codes];
        float sum = 0;
        for (sl::Index i = 0; i < width; ++i)
          sum += static_cast<float>(matrix[row * width + i]) * x[i];
        return weights[scales][row] * sum;
      };
      for (sl::Index i = 0; i < width; ++i) hidden += weights[down][i] * x[i];
      for (sl::Index row = 0; row < width; ++row) {  // the task adds row 0's output to every row's
        float const target = base_times_x(row) + base_times_x(0);
        error[row] = base_times_x(row) + weights[up][row] * hidden - target;
        own_loss += error[row] * error[row] / 2;
      }
    });
    fsdp.begin_backward_pass({.loss = &own_loss}, world.stream());
    fsdp.backward(fsdp.root(), world.stream(), [&](auto weights, auto gradients) {
      for (sl::Index row = 0; row < width; ++row) {
        gradients[up][row] = error[row] * hidden;
        for (sl::Index i = 0; i < width; ++i)
          gradients[down][i] += error[row] * weights[up][row] * x[i];
      }
    });
    loss = sl::step(adamw, sl::NoClip{}).read().loss;
    if (world.rank() == 0 && step == 0) std::printf("the first loss is %.1f\n", loss);
  }

  auto const adapter = sl::selected(fsdp, sl::name_contains(".lora_"));
  sl::save(world, folder / "checkpoint", {adapter, adamw});
  sl::export_weights(world, folder / "adapter", adapter);

  if (world.rank() != 0) return;
  std::printf("the last loss is %.3f, and the adapter's file has %zu tensors\n", loss,
              sl::TensorFiles{folder / "adapter"}.tensors().size());
}

/// Takes a folder for the base, the checkpoint and the adapter.
int main(int argc, char** argv) {
  auto const folder = std::filesystem::path{argc > 1 ? argv[1] : "."} / "lora-run";
  sl::launch(2, [&](sl::Group<>& world) { publish_base(world, folder); });
  sl::launch(3, [&](sl::Group<>& world) { fine_tune(world, folder); });
  remove_all(folder);
}
