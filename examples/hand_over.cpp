// Two ranks train a model, and hand each step's weights to two others, which hold columns in bf16.

#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/sgd.hpp>
#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/transfer.hpp>

#include <algorithm>
#include <iostream>

namespace {

constexpr int steps = 3;

void train(sl::Group<> const& world, sl::Group<> const& trainers) {
  sl::Model model;
  auto const weight = model.add("weight", {100, 30}, sl::init::Zeros{});
  sl::FullySharded<sl::MixedPrecision<float, float>> fsdp{trainers, model, sl::wrap::None{}};
  sl::Sgd sgd{fsdp, {.lr = 1}};

  sl::Transfer hand_over{world, fsdp, {}};  // a source, and no destination
  for (int step = 0; step < steps; ++step) {
    fsdp.backward(fsdp.root(), {}, [&](auto, auto grads) { std::ranges::fill(grads[weight], -1); });
    sl::step(sgd, sl::Clip<sl::L2>{100});
    hand_over.run();
  }
}

void serve(sl::Group<> const& world, sl::Group<> const& servers) {
  auto columns =
      sl::empty<sl::bf16>(servers, sl::ChunkSpec{.dim = 1}, {100, 30}, {.name = "weight"});

  sl::Transfer hand_over{world, {}, columns};  // a destination, and no source
  for (int step = 0; step < steps; ++step) {
    hand_over.run();
    float const first = columns.local_shards()[0].view[0];
    if (servers.rank() == 0) std::cout << "serving " << first << '\n';
  }
}

/// The last five columns of a wider array receive a matrix of 5 by 4, transposed.
bool fills_own_memory(sl::Group<> const& world) {
  auto const rows = sl::full<float>(world, sl::ChunkSpec{}, {5, 4}, 7, {.name = "matrix"});
  float wide[4][8] = {};
  sl::Piece const piece{.box = sl::Box::whole({5, 4}),
                        .data = &wide[0][3],
                        .dtype = sl::DType::float32,
                        .strides = {1, 8}};
  sl::Transfer{world, rows, sl::HeldTensor{"matrix", {5, 4}, piece.dtype, {piece}}}.run();
  return wide[3][2] == 0 && wide[3][7] == 7;
}

}  // namespace

int main() {
  sl::launch(4, [](sl::Group<>& world) {
    if (!fills_own_memory(world)) throw sl::UsageError("the matrix is not in its place.");
    bool const trains = world.rank() < 2;
    sl::Group<> const own = world.split(trains ? 0 : 1).value_or(world);
    (trains ? train : serve)(world, own);
  });
}
