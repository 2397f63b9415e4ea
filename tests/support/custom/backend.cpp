#include <shardlib/comm/launch.hpp>

#include "support/harness.hpp"
#include "support/mailroom.hpp"

namespace test {
namespace {

void run(int ranks, bool check_calls, std::function<void(Group&)> const& body) {
  CAPTURE(ranks);
  Mailroom mailroom;
  sl::launch(ranks, [&](Group& threads) {
    Group world = mailroom.group(threads.rank(), ranks, {std::chrono::seconds{60}, check_calls});
    body(world);
  });
}

}  // namespace

bool is_inside_backend() { return false; }

std::vector<int> rank_counts() { return {1, 2, 3, 5}; }

void once_on_ranks(int ranks, std::function<void(Group&)> const& body) { run(ranks, false, body); }

void on_ranks(int ranks, std::function<void(Group&)> const& body) {
  run(ranks, false, body);
  run(ranks, true, body);
}

}  // namespace test
