// One flat buffer, gathered and reduced by hand, with no FullySharded and no optimizer.

#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/flat_param_handle.hpp>

#include <cstdio>

void train(sl::Group<>& world) {
  auto const stream = world.stream();
  sl::Model model;
  auto const weight = model.add("weight", {10, 30}, sl::init::Zeros{});

  using Handle = sl::FlatParamHandle<sl::MixedPrecision<sl::bf16, float>>;
  std::size_t const bytes = Handle::memory_needed(world, model).total();
  Handle handle{world, model};  // flattens, and keeps this rank's slice

  for (int step = 0; step < 20; ++step) {
    auto const weights = handle.gather(stream);
    auto const gradients = handle.gradients(stream);
    for (sl::Index i = 0; i < weights[weight].size(); ++i)  // pull towards this rank's number
      gradients[weight][i] = sl::bf16{weights[weight][i] - static_cast<float>(world.rank())};
    handle.free(stream);
    handle.reduce({.weight = 1}, stream);

    handle.begin_access(stream);  // or sl::step, with any optimizer of the handle
    std::span<float> const master = handle.master(weight);
    std::span<float> const sum = handle.gradient(weight);
    auto const total = static_cast<float>(handle.totals()->weight);
    for (std::size_t i = 0; i < master.size(); ++i) master[i] -= 0.5F * sum[i] / total;
    handle.end_write(stream);
    handle.clear_gradients(stream);
  }

  double const last = handle.gather(stream)[weight][299];
  if (world.rank() == 0) std::printf("with %zu bytes a rank, the mean rank is %.1f\n", bytes, last);
}

int main() { sl::launch(4, train); }
