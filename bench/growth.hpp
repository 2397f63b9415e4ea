#pragma once

#include <shardlib/optim/adamw.hpp>

#include <malloc.h>

#include <optional>
#include <string>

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

inline void add_sized(std::string const& name, sl::Group<> const& world, Ranks const& ranks,
                      Sizes sizes, bool counts_set_up) {
  add(name, counts_set_up ? 3 : 15, [=, &world, &ranks](benchmark::State& state) {
    std::optional<EvenModel> model;
    double before = 0;
    auto const clear = [&] {
      model.reset();
      ::malloc_trim(0);
      world.barrier();
      before = proportional_mib();
    };
    auto const set_up_and_step = [&] {
      model.emplace(world, sizes);
      for (int step = 0; step < 3; ++step) model->step();
    };
    if (counts_set_up) {
      time_together(state, ranks, 1, set_up_and_step, clear);
    } else {
      clear();
      EvenModel& kept = model.emplace(world, sizes);
      time_together(state, ranks, 2, [&] { kept.step(); });
    }
    state.counters["mib"] = ranks.largest(proportional_mib() - before);
  });
}

inline void add_growth(sl::Group<> const& world, Ranks const& ranks) {
  auto const pair = [&](std::string const& name, Sizes few, Sizes many, bool counts_set_up) {
    add_sized(name + "/few", world, ranks, few, counts_set_up);
    add_sized(name + "/many", world, ranks, many, counts_set_up);
  };
  pair("split", {10, 10, 500'000}, {10, 1000, 5000}, false);
  pair("parameters", {10, 10, 100'000}, {10, 10, 1'000'000}, true);
  pair("units", {100, 10, 5000}, {1000, 10, 5000}, true);
  pair("tensors", {10, 500, 1000}, {10, 5000, 1000}, true);
}

}  // namespace bench
