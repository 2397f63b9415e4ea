// shardlib's collectives over shared memory, on the group's own memory and on adopted memory.

#include <vector>

#include "collective_cases.hpp"
#include "two_ranks.hpp"

namespace {

using bench::Floats;

struct OnGroupMemory {
  sl::Group<> const* world;

  [[nodiscard]] auto allocate(std::size_t count) const {
    return world->allocate<float>(static_cast<sl::Index>(count));
  }
  void all_gather(Floats in, Floats out) const { world->all_gather(in, out); }
  void reduce_scatter(Floats in, Floats out) const { world->reduce_scatter(in, out); }
  void all_reduce(Floats in, Floats out) const { world->all_reduce(in, out); }
  void all_to_all(Floats in, Floats out) const { world->all_to_all(in, out); }
};

struct OnAdoptedMemory : OnGroupMemory {
  static auto allocate(std::size_t count) { return std::vector<float>(count); }
};

}  // namespace

int main(int argc, char** argv) {
  return bench::run_on_two_ranks(argc, argv, [](sl::Group<>& world, bench::Ranks const& ranks) {
    bench::add_collectives("default", ranks, OnGroupMemory{&world});
    bench::add_collectives("adopted", ranks, OnAdoptedMemory{{&world}});
  });
}
