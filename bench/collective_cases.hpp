#pragma once

#include <algorithm>
#include <span>
#include <string>

#include "timing.hpp"

// The cases of the collectives workload, for two ranks and for any library.

namespace bench {

using Floats = std::span<float>;

/// Registers "PREFIX/OPERATION/BYTES". `library` has `allocate(count)` and the four collectives.
template <class Library>
void add_collectives(std::string const& prefix, Ranks const& ranks, Library library) {
  for (std::size_t const bytes : {4U << 10, 1U << 20, 64U << 20}) {
    int const iterations = bytes > (1U << 20) ? 15 : bytes > (4U << 10) ? 501 : 20'001;
    // Inputs are ones, and `expected` is then every element of the output.
    auto const add_case = [&](char const* name, std::size_t in, std::size_t out, float expected,
                              auto call) {
      add(prefix + "/" + name + "/" + std::to_string(bytes), iterations,
          [=, &ranks](benchmark::State& state) {
            auto input = library.allocate(in);
            auto output = library.allocate(out);
            std::ranges::fill(input, 1.0F);
            std::ranges::fill(output, 0.0F);
            time_together(state, ranks, 1 + iterations / 10,
                          [&] { call(Floats{input}, Floats{output}); });
            if (std::ranges::count(output, expected) != std::ssize(output))
              state.SkipWithError("a wrong result");
          });
    };
    std::size_t const full = bytes / sizeof(float);
    add_case("all_gather", full / 2, full, 1,
             [=](Floats in, Floats out) { library.all_gather(in, out); });
    add_case("reduce_scatter", full, full / 2, 2,
             [=](Floats in, Floats out) { library.reduce_scatter(in, out); });
    add_case("all_reduce", full, full, 2,
             [=](Floats in, Floats out) { library.all_reduce(in, out); });
    add_case("all_to_all", full, full, 1,
             [=](Floats in, Floats out) { library.all_to_all(in, out); });
  }
}

}  // namespace bench
