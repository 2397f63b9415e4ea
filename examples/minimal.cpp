// Fits y = 2x - 1 in each of 1,000 lanes, with the weights sharded across four ranks.

#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>

#include <cstdio>

constexpr sl::Index lanes = 1000;

void train(sl::Group<>& world) {
  sl::Model model;  // names, shapes and init ops; no storage yet
  auto const weight = model.add("weight", {lanes}, sl::init::Normal{0, 0.1});
  auto const bias = model.add("bias", {lanes}, sl::init::Zeros{});

  sl::FullySharded fsdp{world, model, sl::wrap::None{}};  // each rank stores a quarter
  sl::AdamW adamw{fsdp, {.lr = 0.05, .weight_decay = 0}};
  sl::RandomKey const data{0, "data"};

  for (int step = 0; step <= 200; ++step) {
    float const x = data.normal(step * world.size() + world.rank());  // this rank's sample
    auto const error = [&](auto weights, sl::Index i) {
      return weights[weight][i] * x + weights[bias][i] - (2 * x - 1);
    };

    float loss = 0;  // the maths is yours, on whole tensors
    fsdp.forward(fsdp.root(), world.stream(), [&](auto weights) {
      for (sl::Index i = 0; i < lanes; ++i) loss += error(weights, i) * error(weights, i) / lanes;
    });
    fsdp.begin_backward_pass({.loss = &loss}, world.stream());
    fsdp.backward(fsdp.root(), world.stream(), [&](auto weights, auto gradients) {
      for (sl::Index i = 0; i < lanes; ++i) {
        gradients[bias][i] = 2 * error(weights, i) / lanes;
        gradients[weight][i] = gradients[bias][i] * x;
      }
    });

    auto const report = sl::step(adamw, sl::Clip<sl::L2>{1.0}).read();
    if (world.rank() == 0 && step % 50 == 0)
      std::printf("step %3d  loss %.6f\n", step, report.loss);
  }
}

int main() {
  sl::launch(4, train);  // threads; under torchrun, mpirun or srun, use sl::connect
}
