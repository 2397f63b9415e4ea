// Sources of your own, which an optimizer trains and a transfer reads.

#include <shardlib/comm/launch.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/transfer.hpp>

#include <algorithm>
#include <cstdio>
#include <vector>

/// A vector of 100 weights, of which each rank holds a run. The engine reads them as bf16.
struct Weights {
  using Place = sl::Cpu;

  explicit Weights(sl::Group<> const& group)
      : own{100 * group.rank() / group.size(), 100 * (group.rank() + 1) / group.size()} {}
  Weights(Weights const&) = delete;  // the shard points into it

  [[nodiscard]] std::span<sl::Shard const> shards() const { return {&shard, 1}; }
  void begin_access(Place::StreamRef /*stream*/) {}
  void end_write(Place::StreamRef /*stream*/) {
    std::ranges::transform(master, compute.begin(), [](float value) { return sl::bf16{value}; });
  }

  sl::Range own;
  std::vector<float> master = std::vector<float>(own.size());
  std::vector<sl::bf16> compute = std::vector<sl::bf16>(own.size());
  sl::TensorInfo info{"weight", {100}};
  sl::Shard shard{&info, sl::Box::whole(info.shape), own, master.data(), sl::DType::float32};
};

struct Trainable : Weights {
  explicit Trainable(sl::Group<> const& group) : Weights{group}, ranks{group} {}

  [[nodiscard]] std::span<sl::Parameter const> parameters() const { return {&parameter, 1}; }
  [[nodiscard]] sl::Group<> const& group() const { return ranks; }
  [[nodiscard]] sl::Totals const* totals() const { return &sums; }
  void end_update(Place::StreamRef /*stream*/) {}  // the optimizer has written `compute` too
  void clear_gradients(Place::StreamRef /*stream*/) { std::ranges::fill(gradient, 0); }

  sl::Group<> ranks;
  sl::Totals sums{.weight = 1, .loss = 0};
  std::vector<float> gradient = std::vector<float>(own.size());
  sl::Parameter parameter{shard, gradient.data(), sl::DType::float32, compute.data(),
                          sl::DType::bfloat16};
};
static_assert(sl::ShardSource<Weights> && sl::ParameterSource<Trainable>);

/// Takes one step, which moves every weight from 0 to 0.5, and then gives rank 0 all of them.
void run(sl::Group<>& world) {
  Trainable model{world};
  sl::AdamW adamw{model, {.lr = 0.5}};
  std::ranges::fill(model.gradient, -1);
  sl::step(adamw, sl::Clip<sl::L2>{1.0});

  auto served = sl::zeros<sl::bf16>(world, sl::ChunkSpec{0, {0}}, {100}, {.name = "weight"});
  sl::Transfer{world, model, served}.run();
  if (world.rank() != 0) return;
  float sum = 0;
  for (float const weight : served.local_shards()[0].view) sum += weight;
  std::printf("the weights add up to %.1f\n", sum);
}

int main() { sl::launch(4, run); }
