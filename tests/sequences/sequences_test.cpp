// With SEQUENCES_SECONDS it goes on for that long, and SEQUENCES_FIRST_SEED says where it starts.

#include <shardlib/comm/launch.hpp>

#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "sequences/player.hpp"
#include "support/checks.hpp"
#include "support/mailroom.hpp"

namespace test {
namespace {

/// Plays a script, with a launch for each stretch between restarts. Returns the count of refusals.
template <class Param>
int play(Script const& script, std::filesystem::path const& folder) {
  Reference reference{script};
  Action const* restart = nullptr;
  std::size_t next = 0;
  int refusals = 0;
  while (next <= script.actions.size()) {
    Layout const& layout = restart == nullptr ? script.layout : restart->layout;
    Mailroom mailroom;
    auto const body = [&, start = reference, first = next,
                       resumed = restart](sl::Group<>& threads) {
      bool const is_custom = layout.transport == Layout::Transport::custom;
      sl::Group<> const world =
          is_custom ? mailroom.group(threads.rank(), layout.ranks, {std::chrono::seconds{20}})
                    : threads;
      Player<Param> player{world, script, layout, start};
      if (resumed != nullptr) sl::load(world, folder, player.state(resumed->view));
      std::size_t at = first;
      for (; at < script.actions.size(); ++at) {
        Action const& action = script.actions[at];
        try {
          if (action.kind != Action::Kind::restart) player.play(action);
          if (action.kind == Action::Kind::restart && player.save(action, folder)) break;
        } catch (std::exception const& error) {
          throw std::runtime_error{sl::detail::concat(
              "in action ", at, " of kind ", static_cast<int>(action.kind), ": ", error.what())};
        }
      }
      player.check_shards();
      if (threads.rank() != 0) return;

      restart = script.actions.data() + at;
      next = at + 1;
      reference = player.expected;
      refusals += player.refusals;
    };
    sl::launch(layout.ranks, {.zero_copy = layout.transport != Layout::Transport::copying}, body);
  }
  return refusals;
}

unsigned setting(char const* name, unsigned usual) {
  char const* const text = std::getenv(name);
  return text == nullptr ? usual : static_cast<unsigned>(std::stoul(text));
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "random sequences of calls match one rank in double precision, or are refused") {
  unsigned const first = setting("SEQUENCES_FIRST_SEED", 0);
  auto const end =
      std::chrono::steady_clock::now() + std::chrono::seconds{setting("SEQUENCES_SECONDS", 0)};
  unsigned seed = first;
  int refusals = 0;
  for (; seed - first < 200 || std::chrono::steady_clock::now() < end; ++seed) {
    CAPTURE(seed);
    Script const script{seed};
    auto const run = script.is_bf16 ? play<sl::bf16> : play<float>;
    REQUIRE_NOTHROW(refusals += run(script, path() / "checkpoint"));
  }
  std::printf("seeds %u to %u matched, with %d calls refused\n", first, seed - 1, refusals);
  CHECK(refusals > 0);
}

}  // namespace
}  // namespace test
