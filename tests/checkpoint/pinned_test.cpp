#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/views.hpp>
#include <shardlib/tensor/create.hpp>

#include <algorithm>
#include <vector>

#include "cuda_double/control.hpp"
#include "support/harness.hpp"

// On the double only, which counts copies.

TEST_CASE("files and a GPU exchange many rows a copy, through a few pinned buffers") {
  test::ScratchFolder const scratch;
  test::once_on_ranks(2, [&](test::Group& world) {
    constexpr sl::Index rows = 4099;
    constexpr sl::Index columns = 258;
    constexpr std::int64_t own_bytes = rows * columns / 2 * sizeof(float);
    sl::ChunkSpec const by_columns{1};
    auto saved = sl::create<float>(world, by_columns, {rows, columns}, sl::init::Uniform{-1, 1});
    auto const expected = test::download(world, saved.local_shards()[0].view);
    auto const check_streams = [&](std::function<void()> const& work) {
      auto const cost = cuda_double::cost_of(work);
      CHECK(cost.pinned_bytes >= own_bytes / (world.rank() + 1) / 2);
      CHECK(cost.pageable_bytes < own_bytes / 100);  // what ranks tell each other
      CHECK(cost.copies < rows / 10);
      CHECK(cost.allocations <= 8);
    };
    auto const check_loads = [&](char const* name, auto rounded) {
      auto loaded = sl::zeros<float>(world, by_columns, {rows, columns});
      check_streams([&] { sl::load(world, scratch.path() / name, loaded); });
      CHECK(std::ranges::equal(test::download(world, loaded.local_shards()[0].view), expected, {},
                               {}, rounded));
    };
    check_streams([&] { sl::save(world, scratch.path() / "state", saved); });
    check_loads("state", [](float value) { return value; });
    check_streams([&] {
      sl::export_weights(world, scratch.path() / "model", sl::cast_to(sl::DType::bfloat16, saved));
    });
    check_loads("model", [](float value) { return float{sl::bf16{value}}; });
  });
}

TEST_CASE("the host reads one window while the next is on its way") {
  test::once_on_ranks(1, [](test::Group& world) {
    auto const values = test::upload(world, std::vector{1.0F, 2.0F, 3.0F, 4.0F, 5.0F});
    sl::Piece const piece{sl::Box::whole({5}), values.data(), sl::DType::float32,
                          sl::Memory::device};
    std::int64_t const before = cuda_double::counters().pinned_bytes;
    std::vector<float> seen;
    sl::detail::Copier{world, 16}.read(
        piece.box, {&piece, 1}, piece.dtype, 2, [&](sl::Range run, void const* window) {
          CHECK(cuda_double::counters().pinned_bytes - before ==
                4 * std::min<sl::Index>(run.end + 2, 5));
          std::copy_n(static_cast<float const*>(window), run.size(), std::back_inserter(seen));
        });
    CHECK(seen == std::vector{1.0F, 2.0F, 3.0F, 4.0F, 5.0F});
  });
}
