// The clipper and checkpoints alone, for an engine that shards and updates its own arrays.

#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/optim/clip.hpp>
#include <shardlib/tensor/parameter_list.hpp>

#include <cstdio>
#include <vector>

/// Goes on from the checkpoint, if there is one, for one step.
void run(sl::Group<>& world, std::filesystem::path const& checkpoint) {
  sl::Range const own{100 * world.rank() / world.size(), 100 * (world.rank() + 1) / world.size()};
  std::vector<float> weights(own.size(), 1);
  std::vector<float> gradients(own.size(), 3);  // as the engine has reduced them

  sl::ParameterList list{world};
  list.add("weight", {10, 10}, weights.data(), gradients.data(), {.part = own});
  if (exists(checkpoint)) sl::load(world, checkpoint, list);

  sl::Clipper clip{list, sl::Clip<sl::L2>{1.0}};
  double const norm = clip().read().grad_norm;  // over all ranks; the gradients are now clipped
  for (std::size_t i = 0; i < weights.size(); ++i) weights[i] -= gradients[i];
  sl::save(world, checkpoint, list);

  if (world.rank() == 0)
    std::printf("%d ranks: norm %.1f, weight %.2f\n", world.size(), norm, weights[0]);
}

/// Takes a folder for the checkpoint.
int main(int argc, char** argv) {
  auto const checkpoint = std::filesystem::path{argc > 1 ? argv[1] : "."} / "own-memory-checkpoint";
  for (int const ranks : {4, 3})
    sl::launch(ranks, [&](sl::Group<>& world) { run(world, checkpoint); });
  remove_all(checkpoint);
}
