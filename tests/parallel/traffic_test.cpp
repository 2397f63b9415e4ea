#include <shardlib/comm/launch.hpp>
#include <shardlib/parallel/redistribute.hpp>

#include <vector>

#include "support/harness.hpp"
#include "support/mailroom.hpp"

TEST_CASE("where a power of two divides the grains, their sum sends what an ordinary one does") {
  for (int const ranks : {2, 4, 8}) {
    test::Mailroom mailroom;
    sl::launch(ranks, [&](sl::Group<>& threads) {
      std::size_t sent = 0;
      auto const world =
          sl::custom_group(threads.rank(), ranks, [&](auto sends, auto receives, auto timeout) {
            for (sl::Message const& message : sends) sent += message.bytes;
            mailroom.exchange(threads.rank(), sends, receives, timeout);
          });
      sl::Shape const shape{48, 64};
      std::vector<float> const addend(shape.numel(), 1);
      std::size_t const others_shares = addend.size() * sizeof(float) / ranks * (ranks - 1);
      for (int const grains : {0, ranks, 8, 24}) {
        sl::Redistributor redistribute{world, grains};
        redistribute.reserve(1 << 16);
        for (auto const to : {sl::layout::split(0), sl::layout::replicated}) {
          std::vector<float> sum(to.box(shape, world.rank(), ranks, grains).numel());
          for (int call = 0; call < 2; ++call) {  // the first may agree on scratch
            sent = 0;
            redistribute([&](int /*k*/) { return std::span{addend}; }, sum,
                         {shape, sl::layout::partial, to});
          }
          CHECK(sent == others_shares * (to == sl::layout::replicated ? 2 : 1));
          CHECK(sum.back() == static_cast<float>(redistribute.grains().total()));
        }
      }
    });
  }
}
