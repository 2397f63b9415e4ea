// The code that docs/ shows, and that no other example has.

#include <shardlib/shardlib.hpp>

#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <vector>

namespace {

/// Pulls each weight towards 1, and returns the last gradient's norm.
double train(sl::Group<>& world, std::filesystem::path const& folder, sl::Index steps) {
  auto const engine_backward = [](auto weights, auto gradients) {
    for (sl::Index i = 0; i < weights.size(); ++i) gradients[i] = sl::bf16{weights[i] - 1};
  };
  double norm = 0;

  sl::Model model;  // names, shapes and init ops; no storage yet
  auto const weight = model.add("h.0.weight", {300, 200}, sl::init::Normal{0, 0.02});
  model.mark("h.0", "Block");

  sl::FullySharded<sl::MixedPrecision<sl::bf16, float>> fsdp{world, model,
                                                             sl::wrap::ByKind{"Block"}};
  sl::AdamW adamw{fsdp, {.lr = 0.05}};

  sl::Index step = 0;
  sl::ShardedView const state{fsdp, adamw, sl::value("step", step)};
  sl::RunFolder run{world, folder, {.last = 2}};
  if (auto const newest = run.newest()) sl::load(world, run.path_of(*newest), state);

  while (step < steps) {
    fsdp.backward(fsdp.unit_of(weight), world.stream(), [&](auto weights, auto gradients) {
      engine_backward(weights[weight], gradients[weight]);  // your maths, on whole tensors
    });
    norm = sl::step(adamw, sl::Clip<sl::L2>{1.0}, world.stream()).read().grad_norm;
    if (++step % 10 == 0) run.save_in_background(step, state);
  }
  run.wait();

  sl::export_weights(world, folder / "export", sl::cast_to(sl::DType::bfloat16, fsdp),
                     {.files = {{"config.json", "{}"}}});
  return norm;
}

/// The same maths under the trainer. Returns whether the loss fell.
bool use_the_trainer(sl::Group<>& world, std::filesystem::path const& folder) {
  sl::Model model;
  auto const weight = model.add("weight", {30, 20}, sl::init::Zeros{});
  sl::FullySharded fsdp{world, model, sl::wrap::None{}};
  float loss = 0;
  auto const forward = [&](sl::Batch const& batch) {
    fsdp.forward(fsdp.root(), world.stream(),
                 [&](auto weights) { loss = std::abs(weights[weight][0] - 1); });
    return sl::MicroBatch{static_cast<float>(batch.samples.size()), &loss};
  };
  auto const backward = [&](sl::Batch const& /*batch*/) {
    fsdp.backward(fsdp.root(), world.stream(), [&](auto weights, auto gradients) {
      for (sl::Index i = 0; i < weights[weight].size(); ++i)
        gradients[weight][i] = weights[weight][i] - 1;
    });
  };

  sl::Sampler sampler{1000, {.micro_batch = 8}};
  sl::Trainer trainer{
      fsdp, sampler, {forward, backward}, {.accumulation = 2, .clip = {1.0}, .lr = 0.05}};

  sl::Checkpoints checkpoints{world, folder, {.every = 20}};
  sl::Progress progress{"samples"};
  trainer.add(checkpoints);
  trainer.add(progress);
  checkpoints.resume(trainer);
  std::vector<double> const losses = trainer.train(/*epochs=*/2);
  return losses.back() < losses.front() / 2;
}

/// Pulls some pooled rows towards zero. Returns whether they moved that way.
bool train_tables(sl::Group<>& world) {
  auto const engine_backward = [](auto pooled, auto gradient) {
    std::ranges::copy(pooled, gradient.begin());
  };
  std::vector<double> norms;

  sl::Tables const described{
      {.name = "users", .rows = 100'000, .width = 16},
      {.name = "films", .rows = 5'000, .width = 8, .features = {"seen", "liked"}}};
  sl::ShardedTables tables = sl::maybe_shard(world, described, {.planner = {.micro_batch = 2}});
  sl::SparseOptimizer adagrad{tables, sl::rows::RowwiseAdagrad{}, {.lr = 0.001}};
  sl::Lookup lookup{tables};

  std::vector<std::string> const keys{"users", "seen", "liked"};
  std::vector<sl::Index> const lengths{1, 1, 3, 0, 1, 2};  // two samples for each key
  std::vector<sl::Index> const ids{7, 99'999, 5, 6, 4'000, 5, 8, 9};
  for (int step = 0; step < 3; ++step) {
    auto const output = lookup.forward({keys, lengths, ids}, world.stream());
    engine_backward(output.pooled(), lookup.gradients(world.stream()).pooled());  // 2 x 32
    lookup.backward(world.stream());
    norms.push_back(sl::step(adagrad, sl::Clip<sl::L2>{1.0}, world.stream()).read().grad_norm);
  }
  return norms.back() < norms.front();
}

}  // namespace

int main() {
  auto const folder =
      std::filesystem::temp_directory_path() / ("shardlib-" + std::to_string(::getpid()));
  std::array<double, 2> norms{};
  sl::launch(4, [&](sl::Group<>& world) {
    if (double const norm = train(world, folder, 10); world.rank() == 0) norms[0] = norm;
  });
  sl::launch(3, [&](sl::Group<>& world) {
    if (double const norm = train(world, folder, 20); world.rank() == 0) norms[1] = norm;
  });
  sl::launch(2, [&](sl::Group<>& world) {
    if (!use_the_trainer(world, folder / "trainer")) throw std::runtime_error{"nothing was learnt"};
    if (!train_tables(world)) throw std::runtime_error{"no row was learnt"};
  });
  std::filesystem::remove_all(folder);
  if (norms[1] >= norms[0] / 2) throw std::runtime_error{"the resumed run learnt nothing"};
  std::cout << "all three examples learnt\n";
}
