#include <shardlib/comm/trace.hpp>
#include <shardlib/core/json.hpp>

#include <fstream>
#include <map>
#include <sstream>
#include <thread>

#include "support/ones.hpp"

namespace {

/// Rank by rank, in the order in which their spans began. It throws unless the trace is JSON.
std::vector<std::string> names_in_trace(std::filesystem::path const& path) {
  std::vector<std::string> names;
  std::ostringstream text;
  text << std::ifstream{path}.rdbuf();
  sl::detail::walk_json(text.str(), "a trace", [&](sl::detail::JsonValue const& value) {
    if (value.path.size() == 3 && value.path[2] == "name") names.emplace_back(value.text);
  });
  return names;
}

/// What rank 0 does with each unit in a micro-batch: + gathers, > is forward and < backward,
/// - reduce-scatters and = all-reduces.
std::string schedule_of(int ranks, sl::ShardingOptions options, bool syncs = true) {
  test::ScratchFolder const scratch;
  options.copying_gather = true;
  test::once_on_ranks(ranks, [&](test::Group& world) {
    test::Ones<> ones{world, options};
    sl::Trace trace{world, scratch.path() / "trace"};
    sl::Scope const mode = syncs ? sl::Scope{nullptr} : ones.fsdp.no_sync();
    ones.fsdp.forward({}, ones.stream, [&](auto /*weights*/) {
      for (std::size_t const unit : {1, 2, 3}) ones.weight({unit});
    });
    ones.fsdp.backward({}, ones.stream, [&](auto /*weights*/, auto /*gradients*/) {
      for (std::size_t const unit : {3, 2, 1}) ones.give(1, sl::Unit{unit});
    });
    trace.finish();
  });
  std::map<std::string, std::string> signs;
  for (std::string const unit : {"root", "a", "b", "c"}) {
    for (auto const& [verb, sign] : {std::pair{"all_gather ", '+'},
                                     {"forward ", '>'},
                                     {"backward ", '<'},
                                     {"reduce_scatter ", '-'},
                                     {"all_reduce ", '='}})
      signs[verb + unit] = sign + unit;
  }
  std::vector<std::string> steps;
  for (std::string const& name : names_in_trace(scratch.path() / "trace")) {
    if (name == "process_name" && !steps.empty()) break;
    if (signs.contains(name)) steps.push_back(signs[name]);
  }
  return sl::detail::join(steps, " ");
}

}  // namespace

TEST_CASE("a trace has every rank's gathers, reductions, updates and own spans") {
  test::ScratchFolder const scratch;
  auto const path = scratch.path() / "trace.json";
  test::once_on_ranks(3, [&](test::Group& world) {
    test::ToyEngine<test::Bf16> toy{world, {.copying_gather = true}};
    sl::Trace trace{world, path};
    test::check_throws<sl::UsageError>([&] { sl::Trace{world, path}; }, {"being traced"});
    {
      sl::Scope const span = trace.span("a \"step\"\n\\ \xff", world.stream());
      if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds{500});
      toy.step(3, world.stream());
    }
    sl::TraceSummary const summary = trace.finish();
    CHECK((summary.exposed_seconds.size() == 3 && summary.dropped_spans == 0));
    if (test::Place::memory == sl::Memory::host) CHECK(summary.slowest_rank == 1);
    test::check_throws<sl::UsageError>([&] { trace.finish(); }, {"once"});
  });
  auto const names = names_in_trace(path);
  for (char const* const name : {"a \"step\"\\x0a\\ \\xff", "all_gather h.3", "reduce_scatter h.0",
                                 "forward h.1", "backward root", "measure", "update"}) {
    CHECK_MESSAGE(std::ranges::count(names, name) == 3, std::string{name});
  }
}

TEST_CASE("a trace stops at its limit, and refuses a path that it cannot write") {
  test::ScratchFolder const scratch;
  test::once_on_ranks(2, [&](test::Group& world) {
    test::check_throws<sl::FileError>(
        [&] { sl::Trace{world, scratch.path() / "absent" / "trace"}; }, {"absent/trace"});
    sl::Trace trace{world, scratch.path() / "trace", 2};
    for (int i = 0; i < 5; ++i) world.barrier(world.stream());
    CHECK(trace.finish().dropped_spans == 2 * 3);
  });
  CHECK(std::ranges::count(names_in_trace(scratch.path() / "trace"), "barrier") == 2 * 2);
}

TEST_CASE("each strategy and prefetch mode sends what it should, and when") {
  using enum sl::Strategy;
  using enum sl::BackwardPrefetch;
  std::string const ahead = "+root +a >root +b >a +c >b >c <root ";
  // Of the two buffers, c has taken a's.
  CHECK(schedule_of(2, {}) == ahead + "<c -c +a <b -b <a -a -root");
  CHECK(schedule_of(2, {.backward_prefetch = after}) == ahead + "<c -c <b +a -b <a -a -root");
  CHECK(schedule_of(
            2, {.forward_prefetch = false, .backward_prefetch = off, .limit_all_gathers = 1}) ==
        "+root >root +a >a +b >b +c >c <root <c -c +b <b -b +a <a -a -root");
  CHECK(schedule_of(2, {shard_grad_op}) == ahead + "<c -c <b -b <a -a -root");
  CHECK(schedule_of(2, {shard_grad_op}, false) == ahead + "<c <b <a");
  CHECK(schedule_of(2, {no_shard}) == ">root >a >b >c <root <c =c <b =b <a =a =root");
  CHECK(schedule_of(4, {hybrid_shard, 2}) == ahead + "<c -c =c +a <b -b =b <a -a =a -root =root");
  CHECK(schedule_of(1, {}) == schedule_of(1, {no_shard}));
}
