#include <shardlib/comm/nccl.hpp>

#include "support/cuda/rank_limit.hpp"
#include "support/harness.hpp"

namespace test {
namespace {

/// Asked in a child, because a process that has used CUDA cannot fork ranks.
int device_count() {
  static int const count = [] {
    SharedArray<int> const found{1};
    sl::launch(1, {.ranks_as = sl::RanksAs::processes}, [&](sl::Group<>& /*alone*/) {
      static_cast<void>(cudaGetDeviceCount(found.data()));
    });
    return found[0];
  }();
  return count;
}

}  // namespace

bool is_inside_backend() { return false; }

// Each launch costs seconds of CUDA and NCCL start-up, so this back end tries few of them.

std::vector<int> rank_counts() { return {1, device_count() == 2 ? 2 : 3}; }

void once_on_ranks(int ranks, std::function<void(Group&)> const& body) {
  stop_if_over_rank_limit(ranks);
  CAPTURE(ranks);
  sl::launch_cuda(ranks,
                  {.timeout = std::chrono::seconds{60}, .share_device = ranks > device_count()},
                  [&](Group& world) { reporting_failed_checks([&] { body(world); }); });
}

void on_ranks(int ranks, std::function<void(Group&)> const& body) { once_on_ranks(ranks, body); }

}  // namespace test
