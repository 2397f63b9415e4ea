// Goes on with a run that FSDP2 began: Sequential(Linear(7, 13), Tanh(), Linear(13, 5)) under AdamW
// and a linear warm-up, as tests/examples/resume_from_pytorch.py trains and saves it.

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/pytorch_run.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>

#include <array>
#include <cmath>
#include <cstdio>

constexpr int inputs = 7;
constexpr int width = 13;
constexpr int outputs = 5;
constexpr int batch = 6;

/// A sample's inputs come first, and then its targets.
float datum(sl::Index sample, int i) {
  return static_cast<float>(std::sin(static_cast<double>((sample + 1) * (i + 2))));
}

struct Network {
  sl::Model<> model;
  sl::TensorId w1 = model.add("0.weight", {width, inputs}, sl::init::Zeros{});
  sl::TensorId b1 = model.add("0.bias", {width}, sl::init::Zeros{});
  sl::TensorId w2 = model.add("2.weight", {outputs, width}, sl::init::Zeros{});
  sl::TensorId b2 = model.add("2.bias", {outputs}, sl::init::Zeros{});

  std::array<float, width> hidden{};
  std::array<float, outputs> errors{};

  /// Returns the mean squared error.
  float forward(auto weights, sl::Index sample) {
    float loss = 0;
    for (int h = 0; h < width; ++h) {
      float sum = weights[b1][h];
      for (int i = 0; i < inputs; ++i) sum += weights[w1][h * inputs + i] * datum(sample, i);
      hidden[h] = std::tanh(sum);
    }
    for (int o = 0; o < outputs; ++o) {
      errors[o] = weights[b2][o] - datum(sample, inputs + o);
      for (int h = 0; h < width; ++h) errors[o] += weights[w2][o * width + h] * hidden[h];
      loss += errors[o] * errors[o] / outputs;
    }
    return loss;
  }

  void backward(auto weights, auto gradients, sl::Index sample) const {
    for (int o = 0; o < outputs; ++o) gradients[b2][o] = 2 * errors[o] / outputs;
    for (int h = 0; h < width; ++h) {
      for (int o = 0; o < outputs; ++o) {
        gradients[w2][o * width + h] = gradients[b2][o] * hidden[h];
        gradients[b1][h] += gradients[b2][o] * weights[w2][o * width + h];
      }
      gradients[b1][h] *= 1 - hidden[h] * hidden[h];
      for (int i = 0; i < inputs; ++i)
        gradients[w1][h * inputs + i] = gradients[b1][h] * datum(sample, i);
    }
  }
};

void train(sl::Group<>& world, char const* folder, char const* export_folder) {
  Network network;
  sl::FullySharded fsdp{world, network.model, sl::wrap::None{}};
  sl::AdamW adamw{fsdp,
                  {.lr = 0.05,
                   .beta2 = 0.95,
                   .weight_decay = 0.1,
                   .groups = {{.select = sl::fewer_dimensions_than(2), .weight_decay = 0}}},
                  sl::WarmupCosine{.warmup_steps = 10, .total_steps = 100}};

  sl::TensorFiles const files = sl::open_tensor_files(world, folder);
  sl::Index const done = sl::resume_from_pytorch(
      world, files, {fsdp, adamw}, {.model = "app.model.", .optimizer = "app.optim."});

  for (sl::Index step = 0; step < 3; ++step) {
    for (int i = world.rank(); i < batch; i += world.size()) {
      sl::Index const sample = step * batch + i;
      float loss = 0;
      fsdp.forward(fsdp.root(), world.stream(),
                   [&](auto weights) { loss = network.forward(weights, sample); });
      fsdp.begin_backward_pass({.loss = &loss}, world.stream());
      fsdp.backward(fsdp.root(), world.stream(), [&](auto weights, auto gradients) {
        network.backward(weights, gradients, sample);
      });
    }
    auto const report = sl::step(adamw, sl::NoClip{}).read();
    if (world.rank() == 0)
      std::printf("step %d  loss %.8f\n", static_cast<int>(done + step + 1), report.loss);
  }
  sl::export_weights(world, export_folder, fsdp);
}

int main(int argc, char** argv) try {
  if (argc != 3) throw sl::UsageError("give PyTorch's checkpoint, and a folder for the export.");
  sl::launch(3, [&](sl::Group<>& world) { train(world, argv[1], argv[2]); });
} catch (sl::Error const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
