#pragma once

#include <shardlib/optim/adamw.hpp>

#include <malloc.h>

#include <optional>
#include <string>
#include <vector>

#include "gpt2_shapes.hpp"
#include "two_ranks.hpp"

// How a step and its set-up grow with the parameters, the units and the tensors.

namespace bench {

struct Sizes {
  sl::Index units;
  sl::Index tensors_in_unit;
  sl::Index tensor_elements;
};

struct EvenModel {
  EvenModel(sl::Group<> const& world, Sizes const& sizes)
      : fsdp{world, shapes(sizes), sl::wrap::ByKind{"Block"}, {.overwrites_gradients = true}},
        adamw{fsdp} {}

  static sl::Model<> shapes(Sizes const& sizes) {
    sl::Model model;
    for (sl::Index unit = 0; unit < sizes.units; ++unit) {
      model.mark(std::to_string(unit), "Block");
      for (sl::Index i = 0; i < sizes.tensors_in_unit; ++i) {
        model.add(std::to_string(unit) + '.' + std::to_string(i), {sizes.tensor_elements},
                  sl::init::Normal{0, 0.02});
      }
    }
    return model;
  }

  void step() {
    pass_without_maths(fsdp, {});
    if (sl::step(adamw, sl::Clip<sl::L2>{1}).read().skipped)
      throw sl::NumericError("a step was skipped.");
  }

  ShardedGpt2 fsdp;
  sl::AdamW<> adamw;
};

inline void add_set_up_and_steps(std::string const& name, sl::Group<> const& world,
                                 Ranks const& ranks, Sizes sizes) {
  add(name, 5, [=, &world, &ranks](benchmark::State& state) {
    std::optional<EvenModel> model;
    double before = 0;
    auto const clear = [&] {
      model.reset();
      ::malloc_trim(0);
      world.barrier();
      before = proportional_mib();
    };
    auto const set_up_and_step = [&] {
      EvenModel& made = model.emplace(world, sizes);
      for (int step = 0; step < 3; ++step) made.step();
    };
    time_together(state, ranks, 1, set_up_and_step, clear);
    state.counters["mib"] = ranks.largest(proportional_mib() - before);
  });
}

/// The same elements in 100 tensors and in 10,000. Their steps take turns, because this ratio is
/// smaller than a shared machine's drift.
inline void add_split(sl::Group<> const& world, Ranks const& ranks) {
  add("split", 41, [&world, &ranks](benchmark::State& state) {
    EvenModel few{world, {10, 10, 500'000}};
    EvenModel many{world, {10, 1000, 5000}};
    std::vector<double> few_seconds;
    time_together(
        state, ranks, 2, [&] { many.step(); },
        [&] { few_seconds.push_back(seconds_from_barrier(ranks, [&] { few.step(); })); });
    state.counters["few_ms"] = slowest_median_ms(ranks, few_seconds);
  });
}

inline void add_growth(sl::Group<> const& world, Ranks const& ranks) {
  auto const pair = [&](std::string const& name, Sizes few, Sizes many) {
    add_set_up_and_steps(name + "/few", world, ranks, few);
    add_set_up_and_steps(name + "/many", world, ranks, many);
  };
  add_split(world, ranks);
  pair("parameters", {10, 10, 100'000}, {10, 10, 1'000'000});
  pair("units", {100, 10, 5000}, {1000, 10, 5000});
  pair("tensors", {10, 500, 1000}, {10, 5000, 1000});
}

}  // namespace bench
