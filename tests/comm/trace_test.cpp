#include <shardlib/comm/trace.hpp>
#include <shardlib/core/json.hpp>

#include <fstream>
#include <map>
#include <sstream>
#include <thread>

#include "support/toy_engine.hpp"

namespace {

/// How often each name is in a trace. It throws unless that is JSON.
std::map<std::string, int> names_in_trace(std::filesystem::path const& path) {
  std::map<std::string, int> counts;
  std::ostringstream text;
  text << std::ifstream{path}.rdbuf();
  sl::detail::walk_json(text.str(), "a trace", [&](sl::detail::JsonValue const& value) {
    if (value.path.size() == 3 && value.path[2] == "name") ++counts[std::string{value.text}];
  });
  return counts;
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
  auto counts = names_in_trace(path);
  for (char const* const name : {"a \"step\"\\x0a\\ \\xff", "all_gather h.3", "reduce_scatter h.0",
                                 "forward h.1", "backward root", "measure", "update"}) {
    CHECK_MESSAGE(counts[name] == 3, std::string{name});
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
  CHECK(names_in_trace(scratch.path() / "trace")["barrier"] == 2 * 2);
}
