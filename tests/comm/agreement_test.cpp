// What is checked on one transport is checked on all.

#include <shardlib/comm/launch.hpp>
#include <shardlib/comm/threads.hpp>
#include <shardlib/optim/ema.hpp>

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "support/mailroom.hpp"
#include "support/ones.hpp"

namespace test {
namespace {

/// Over a transport that compares no call by itself.
void on_two_hosts(std::function<void(Group&)> const& body) {
  Mailroom mailroom;
  sl::launch(2, [&](Group& threads) {
    Group world = mailroom.group(threads.rank(), 2, {.timeout = std::chrono::seconds{20}});
    body(world);
  });
}

TEST_CASE("equal units in another order apply nothing, and reading the report says so") {
  for (sl::Norm const norm : {sl::Norm::l2, sl::Norm::max}) {
    on_two_hosts([&](Group& world) {
      Ones ones{world, {.backward_prefetch = sl::BackwardPrefetch::off}};
      for (std::size_t const turn : {0, 1}) {
        std::size_t const unit = 1 + (turn + static_cast<std::size_t>(world.rank())) % 2;
        ones.give(unit == 1 ? 1 : 3, sl::Unit{unit});
      }
      auto const pending = sl::step(ones.sgd, sl::ClipOptions{0, norm});
      check_throws<sl::MismatchError>([&] { static_cast<void>(pending.read()); },
                                      {"applied nothing", "check_calls"});
      CHECK((first_of<float>(ones.fsdp, "a") == 1 && first_of<float>(ones.fsdp, "b") == 1));
    });
  }
}

TEST_CASE("two equal models, or their optimizers, in another order are found on every transport") {
  for (int const swapped : {0, 1, 2}) {
    auto const body = [&](Group& world) {
      Ones one{world};
      Ones other{world};
      auto const both = [&](int stage, auto work) {
        bool const swaps = stage == swapped && world.rank() == 1;
        work(swaps ? other : one);
        work(swaps ? one : other);
      };
      both(0, [](Ones<>& ones) { ones.fsdp.forward({1}, ones.stream, [](auto /*weights*/) {}); });
      both(1, [](Ones<>& ones) { ones.give(1); });
      both(2, [](Ones<>& ones) { ones.step(); });
    };
    CHECK_THROWS_AS(on_two_hosts(body), sl::MismatchError);
    CHECK_THROWS_AS(sl::launch(2, body), sl::MismatchError);
  }
}

TEST_CASE("an average that one rank alone updates is found on every transport") {
  auto const body = [](Group& world) {
    Ones ones{world};
    sl::Ema ema{ones.fsdp};
    if (world.rank() == 0) ema.update();
    ones.give(1);
    ones.step();
  };
  CHECK_THROWS_AS(on_two_hosts(body), sl::MismatchError);
  CHECK_THROWS_AS(sl::launch(2, body), sl::MismatchError);
}

TEST_CASE("rates that differ between ranks apply nothing") {
  auto const body = [](Group& world) {
    Ones ones{world};
    if (world.rank() == 0) ones.sgd.set_rates([](double base) { return base / 2; });
    ones.give(1);
    check_throws<sl::MismatchError>([&] { ones.step(); }, {"different rates"});
    CHECK(ones.weight() == 1);
  };
  on_two_hosts(body);
  sl::launch(2, body);
}

TEST_CASE("a reduction of another kind is found at the next call of the host channel") {
  on_two_hosts([](Group& world) {
    std::vector<float> values(4);
    world.all_reduce(values, values,
                     {.op = world.rank() == 0 ? sl::ReduceOp::sum : sl::ReduceOp::max});
    check_throws<sl::MismatchError>([&] { world.host().together("a save", [] {}); },
                                    {"different calls before", "a save"});
  });
}

TEST_CASE("shared memory refuses the passes that a network would") {
  auto const refused = [](std::function<void(Ones<>&, bool)> const& body) {
    auto const run = [&](Group& world) {
      Ones ones{world};
      body(ones, world.rank() == 0);
    };
    check_throws<sl::MismatchError>([&] { sl::launch(2, run); }, {"different units", "`idle`"});
  };
  refused([](Ones<>& ones, bool is_first) {
    if (is_first) ones.fsdp.idle(sl::Pass::forward, {});
  });
  refused([](Ones<>& ones, bool is_first) {
    if (is_first) ones.fsdp.idle(sl::Pass::forward, {});
    ones.fsdp.idle(sl::Pass::backward, {});
    ones.step();
  });
}

TEST_CASE("ranks may differ in their threads after the scratch has grown") {
  sl::launch(2, {.timeout = std::chrono::seconds{20}}, [](Group& ranks) {
    std::vector<float> values(5000, 1);
    ranks.all_reduce<sl::Ordered, sl::bf16>(values, values);
    sl::with_threads(ranks, 1 + ranks.rank()).all_reduce<sl::Ordered, sl::bf16>(values, values);
    CHECK(values == std::vector<float>(5000, 4));
  });
}

TEST_CASE("time in which the whole job was stopped does not count towards a deadline") {
  using std::chrono::milliseconds;
  SharedArray<std::atomic<int>> const stage{1};
  pid_t const job = ::fork();
  if (job == 0) {
    auto const body = [&](Group& world) {
      world.barrier();
      if (world.rank() == 1) {
        stage[0] = 1;
        while (stage[0] != 2) std::this_thread::sleep_for(milliseconds{1});
      }
      world.barrier();
    };
    sl::detail::ignoring_errors([&] {
      sl::launch(2, {.timeout = milliseconds{2000}}, body);
      ::_exit(0);
    });
    ::_exit(1);
  }
  int status = -1;
  while (stage[0] != 1 && ::waitpid(job, &status, WNOHANG) == 0)
    std::this_thread::sleep_for(milliseconds{1});
  std::this_thread::sleep_for(milliseconds{50});
  ::kill(job, SIGSTOP);
  std::this_thread::sleep_for(milliseconds{2500});
  ::kill(job, SIGCONT);
  std::this_thread::sleep_for(milliseconds{200});
  stage[0] = 2;
  ::waitpid(job, &status, 0);
  CHECK(status == 0);
}

}  // namespace
}  // namespace test
