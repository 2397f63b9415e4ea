#include <algorithm>
#include <map>
#include <string>

#include "../../bench/gpu_passes.hpp"
#include "cuda_double/addresses.hpp"
#include "support/harness.hpp"

// On the double only. This file and the library's kernels are compiled to report their accesses.

namespace {

using KernelTraffic = std::map<std::string, cuda_double::Traffic>;

sl::Index bytes_of_all(KernelTraffic const& kernels) {
  sl::Index bytes = 0;
  for (auto const& [name, traffic] : kernels) bytes += traffic.bytes();
  return bytes;
}

void check_no_races(KernelTraffic const& kernels) {
  for (auto const& kernel : kernels) {
    INFO(kernel.first);
    CHECK(kernel.second.races == 0);
  }
}

/// A kernel that moves only a pass's ids or sums may scatter them.
void check_coalesced(KernelTraffic const& kernels) {
  for (auto const& kernel : kernels) {
    if (10 * kernel.second.bytes() < bytes_of_all(kernels)) continue;
    INFO(kernel.first);
    CHECK(kernel.second.coalesced_share() >= 0.9);
  }
}

/// Doubles a matrix of 64 by 64. Its threads start `apart` elements apart, and go on by `stride`.
struct DoubleLines {
  float* values;
  sl::Index apart;
  sl::Index stride;

  void operator()(sl::Index thread) const {
    using Pack = sl::detail::Pack<sl::detail::ScalarLanes<8>>;
    for (sl::Index turn = 0; turn < 8; ++turn) {
      sl::Index const at = thread * apart + turn * stride;
      (Pack::load(values, at) * 2).store(values, at);
    }
  }
};

/// Each lane writes its element, and then copies that of its neighbour in a group `shift` further.
struct ReadNeighbours {
  float* values;
  bool syncs;
  sl::Index shift;

  static int lanes() { return 4; }

  template <class Threads>
  void run(sl::Index group) const {
    float* const own = values + 4 * group;
    Threads::each_lane([&](int lane) { own[lane] = 1; });
    if (syncs) Threads::sync();
    Threads::each_lane([&](int lane) { own[32 + lane] = own[4 * shift + (lane ^ 1)]; });
  }
};

}  // namespace

TEST_CASE("the trace tells a thread for each row from threads that lie side by side") {
  test::once_on_ranks(1, [](test::Group& world) {
    auto const matrix = test::upload(world, std::vector<float>(64 * 64, 1));
    auto const traffic = [&](sl::Index apart, sl::Index stride) {
      KernelTraffic const kernels = cuda_double::traffic_of(
          [&] { sl::for_each(world.stream(), 64, DoubleLines{matrix.data(), apart, stride}); });
      CHECK(kernels.size() == 1);
      CHECK(kernels.begin()->first.find("DoubleLines") != std::string::npos);
      CHECK(bytes_of_all(kernels) == 2 * 64 * 64 * 4);
      return kernels.begin()->second;
    };
    CHECK(traffic(64, 8).coalesced_share() == 0);
    CHECK(traffic(8, 8 * 64).coalesced_share() == 1);
  });
}

TEST_CASE("the trace finds lanes that lack a sync, and groups that lean on each other") {
  test::once_on_ranks(1, [](test::Group& world) {
    auto const values = test::upload(world, std::vector<float>(64));
    auto const races = [&](bool syncs, sl::Index shift) {
      ReadNeighbours const kernel{values.data(), syncs, shift};
      return cuda_double::traffic_of([&] { sl::for_each(world.stream(), 2, kernel); })
          .begin()
          ->second.races;
    };
    CHECK(races(true, 0) == 0);
    CHECK(races(false, 0) == 8);
    CHECK(races(true, 1) == 4);
  });
}

TEST_CASE("in each pass over memory, neighbouring lanes touch neighbouring addresses") {
  test::once_on_ranks(1, [](test::Group& world) {
    auto const check = [](gpu_passes::Pass const& pass) {
      INFO(pass.name);
      pass.prepare();
      KernelTraffic const kernels = cuda_double::traffic_of(pass.work);
      check_no_races(kernels);
      if (pass.target == gpu_passes::for_time_alone) return;
      // So the trace has seen the pass, and the benchmark claims no bytes that are not moved.
      CHECK(bytes_of_all(kernels) >= pass.bytes);
      check_coalesced(kernels);
    };
    gpu_passes::Passes{world, 1 << 15, 0, check}.visit_all();
  });
}

TEST_CASE("they also do where gradients are encoded, which takes two ranks") {
  test::once_on_ranks(2, [](test::Group& world) {
    constexpr sl::Index count = 1 << 13;
    sl::Model model;
    model.add("weight", {count}, sl::init::Ones{});
    sl::FullySharded<sl::MixedPrecision<sl::bf16, float>, sl::Cuda> fsdp{
        world, model, sl::wrap::None{}, {.gradient_codec = sl::BlockCodec::int8}};
    KernelTraffic const kernels = cuda_double::traffic_of([&] {
      fsdp.backward(fsdp.root(), world.stream(), [](auto /*parameters*/, auto /*gradients*/) {});
    });
    CHECK(bytes_of_all(kernels) >= (2 + 1) * count + (1 + 2) * count);
    check_coalesced(kernels);
    check_no_races(kernels);
  });
}

TEST_CASE("no threads race in rows that are narrow, or end in mid-block, or are not aligned") {
  test::once_on_ranks(1, [](test::Group& world) {
    auto const check = [](gpu_passes::Pass const& pass) {
      INFO(pass.name);
      pass.prepare();
      check_no_races(cuda_double::traffic_of(pass.work));
    };
    for (sl::Index const trim : {3, 120})
      gpu_passes::Passes{world, 1 << 15, trim, check}.visit_all();
  });
}
