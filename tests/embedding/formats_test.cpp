#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/quantized_rows.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/embedding/dense_tables.hpp>
#include <shardlib/optim/adamw.hpp>

#include <cmath>
#include <limits>
#include <numeric>

#include "support/bags.hpp"

namespace test::formats {
namespace {

using sl::DType;
using sl::RowFormat;
using Bytes = std::vector<std::uint8_t>;

template <class T>
std::vector<T> read_whole(sl::TensorFiles const& files, std::string const& name) {
  Index const count = files.at(name).shape.numel();
  std::vector<T> values(count);
  files.read(name, {0, count}, std::span{values});
  return values;
}

template <class T>
void append_bits(Bytes& bytes, T value) {
  for (auto const byte : std::bit_cast<std::array<std::uint8_t, sizeof(T)>>(value))
    bytes.push_back(byte);
}

/// A row as docs/exporting.md describes it.
Bytes packed_by_hand(std::span<float const> row, RowFormat format) {
  bool const has_nibbles = to_string(format).ends_with('4');
  bool const is_wide = format == RowFormat::int8;
  float const top = has_nibbles ? 15 : 255;
  auto const kept = [&](float value) { return is_wide ? value : float{sl::fp16{value}}; };
  float const least = kept(std::ranges::min(row));
  float const range = std::ranges::max(row) - least;
  float const scale = range == 0 && !is_wide ? 1 : kept(range / top);
  Bytes codes;
  for (std::size_t i = 0; i < row.size(); ++i) {
    float const steps = (row[i] - least) * (is_wide ? top / (range + 1e-8F) : 1 / scale);
    auto const code = static_cast<std::uint8_t>(std::clamp(std::nearbyint(steps), 0.0F, top));
    if (has_nibbles && i % 2 == 1) {
      codes.back() |= static_cast<std::uint8_t>(16 * code);
    } else {
      codes.push_back(code);
    }
  }
  Bytes numbers;
  for (float const number : {scale, least})
    is_wide ? append_bits(numbers, number) : append_bits(numbers, sl::fp16{number});
  bool const is_torchrec = to_string(format).starts_with("torchrec");
  codes.insert(is_torchrec ? codes.begin() : codes.end(), numbers.begin(), numbers.end());
  while (is_torchrec && codes.size() % 16 != 0) codes.push_back(0);
  return codes;
}

Bytes packed_by_hand(sl::TensorFiles const& plain, sl::Table const& table, RowFormat format) {
  std::vector const values = read_whole<float>(plain, table.name);
  Bytes all;
  for (Index row = 0; row < table.rows; ++row) {
    std::ranges::copy(
        packed_by_hand(std::span{values}.subspan(row * table.width, table.width), format),
        back_inserter(all));
  }
  return all;
}

TEST_CASE("quantised rows are those of a plain loop, under any plan, dtype and budget") {
  ScratchFolder const folder;
  sl::Tables const declared{
      {"a", 37, 6}, {"b", 11, 34, DType::bfloat16}, {"c", 2, 8, DType::float16}};
  for (int ranks = 1; sl::TableSharding const sharding : all_shardings) {
    CAPTURE(to_string(sharding));
    once_on_ranks(ranks++, [&](Group& world) {
      ShardedTables tables{world, declared, plan_with(declared, sharding, world.size())};
      std::vector<Index> ids{-1, Index{1} << 62, 3};
      sl::State const state{tables, sl::replicated("ids", std::span{ids})};
      sl::export_weights(world, folder.path() / "plain", state);
      sl::TensorFiles const plain{folder.path() / "plain"};
      for (RowFormat const format :
           {RowFormat::int8, RowFormat::int4, RowFormat::torchrec_int8, RowFormat::torchrec_int4}) {
        auto const path = folder.path() / to_string(format);
        sl::export_weights(world, path, sl::quantized_rows(state, format),
                           {.staging_bytes = world.size() % 2 == 0 ? 1U << 20 : 1024U});
        sl::TensorFiles const packed{path};
        CHECK(read_whole<Index>(packed, "ids") == ids);
        for (sl::Table const& table : declared.all()) {
          CHECK(read_whole<std::uint8_t>(packed, table.name) ==
                packed_by_hand(plain, table, format));
          CHECK(packed.at(table.name).shape[0] == table.rows);
          CHECK(packed.values().at(table.name + ".row_format") == to_string(format));
        }
      }
      // The 4-bit rows of "c" have as many bytes as it has columns.
      sl::LoadOptions const only_c{.drop = [](std::string const& name) { return name != "c"; }};
      check_throws<sl::Error>([&] { sl::load(world, folder.path() / "int4", tables, only_c); },
                              {"'c'", "uint8"});
    });
  }
}

TEST_CASE("quantised rows come from a home too, and keep an open table's ids beside them") {
  ScratchFolder const folder;
  once_on_ranks(3, [&](Group& world) {
    sl::Tables const declared{{.name = "open", .rows = 20, .width = 6, .open_ids = true},
                              {"far", 90, 6}};
    sl::EmbeddingPlan plan = plan_with(declared, sl::TableSharding::row_wise, world.size());
    plan.tables[1].home =
        Place::memory == sl::Memory::device ? sl::TableHome::host : sl::TableHome::file;
    plan.tables[1].cache_rows = 8;
    ShardedTables tables{world, declared, plan, {.folder = folder.path()}};
    sl::SparseOptimizer sgd{tables, sl::rows::Sgd{}};
    sl::Lookup lookup{tables};
    lookup.forward(Bags{{"open", "far"}, {2, 1}, {-7, Index{world.rank()} << 40, 31}},
                   world.stream());
    upload(world, lookup.gradients(world.stream()).pooled().data(), std::vector<float>(12, 1));
    lookup.backward(world.stream());
    sl::step(sgd, sl::NoClip{}, world.stream());

    sl::export_weights(world, folder.path() / "packed",
                       sl::quantized_rows(tables, RowFormat::int4));
    sl::export_weights(world, folder.path() / "plain", tables);
    sl::TensorFiles const plain{folder.path() / "plain"};
    sl::TensorFiles const packed{folder.path() / "packed"};
    for (sl::Table const& table : declared.all())
      CHECK(read_whole<std::uint8_t>(packed, table.name) ==
            packed_by_hand(plain, table, RowFormat::int4));
    for (char const* const name : {"open.open_ids", "open.last_uses"})
      CHECK(read_whole<Index>(packed, name) == read_whole<Index>(plain, name));
    CHECK(std::ranges::count(read_whole<Index>(packed, "open.open_ids"), -7) == 1);
  });
}

TEST_CASE("rows that cannot be quantised are refused on every rank, and leave no files") {
  ScratchFolder const folder;
  once_on_ranks(2, [&](Group& world) {
    auto const path = folder.path() / "out";
    std::vector<float> values(12);
    auto const rows = [&](sl::Shape const& shape, RowFormat format) {
      return sl::quantized_rows(sl::replicated("t", sl::TensorView<float>{values.data(), shape}),
                                format);
    };
    auto const refused = [&](sl::State const& state, std::string_view phrase) {
      check_throws<sl::UsageError>([&] { sl::export_weights(world, path, state); }, {phrase});
      CHECK(!exists(path / "model.safetensors"));
    };
    refused(rows({4, 3}, RowFormat::int4), "even width");
    refused(rows({12}, RowFormat::int8), "picks no");
    refused(sl::block_scaled(rows({3, 4}, RowFormat::int8), {}), "picks it too");
    for (float const bad :
         {std::numeric_limits<float>::infinity(), std::numeric_limits<float>::quiet_NaN()}) {
      values[9] = bad;
      refused(rows({3, 4}, RowFormat::int8), "row 2 of 't' is not finite");
    }
    for (float const large : {-7e4F, 2e7F}) {
      values[9] = large;
      refused(rows({3, 4}, RowFormat::int4), "float16");
      refused(rows({3, 4}, RowFormat::torchrec_int8), "float16");
    }
    values[9] = -(values[8] = 3e38F);
    refused(rows({3, 4}, RowFormat::int8), "float32");

    values[8] = 0;
    sl::State const view = rows({3, 4}, RowFormat::int8);
    sl::export_weights(world, path, view);
    check_throws<sl::UsageError>([&] { sl::load(world, path, view); }, {"a load cannot"});
    check_throws<sl::UsageError>([&] { sl::save(world, folder.path() / "saved", view); },
                                 {"a save cannot"});
  });
}

TEST_CASE("a dense optimizer moves 16-bit tables by less than their step, alike on any plan") {
  constexpr Index rows = 9;
  constexpr Index width = 83;
  constexpr int steps = 4;
  struct Start {
    char const* name;
    DType dtype;
    double value;
    /// A quarter of the way to the next value below.
    double lr;
  };
  constexpr std::array<Start, 3> starts{{{"bf16", DType::bfloat16, 1, 0x1p-10},
                                         {"fp16", DType::float16, 1, 0x1p-13},
                                         {"subnormal", DType::float16, 0x1p-23, 0x1p-26}}};
  sl::Tables declared;
  sl::AdamWOptions options{.weight_decay = 0};
  Bags bags;
  for (Start const& start : starts) {
    declared.add({.name = start.name,
                  .rows = rows,
                  .width = width,
                  .dtype = start.dtype,
                  .init = sl::init::Normal{start.value, 0}});
    options.groups.push_back(
        {[&](auto const& table) { return table.name == start.name; }, start.lr});
    bags.keys.emplace_back(start.name);
    bags.lengths.push_back(rows - 1);
    for (Index id = 1; id < rows; ++id) bags.ids.push_back(id);
  }

  ScratchFolder const folder;
  auto const train = [&](int ranks, sl::TableSharding sharding, int first, int end) {
    once_on_ranks(ranks, [&](Group& world) {
      ShardedTables tables{world, declared, plan_with(declared, sharding, ranks)};
      sl::DenseTables dense{tables};
      sl::AdamW adamw{dense, options};
      sl::Lookup lookup{tables};
      if (first > 0) sl::load(world, folder.path() / "saved", {tables, adamw});
      for (int step = first; step < end; ++step) {
        lookup.forward(world.rank() == 0 ? bags : Bags{}, world.stream());
        auto const gradients = lookup.gradients(world.stream()).pooled();
        upload(world, gradients.data(), std::vector<float>(gradients.size(), 1));
        lookup.backward(world.stream());
        sl::step(adamw, sl::NoClip{}, world.stream());
      }
      // Both of these refuse replicas that differ.
      if (end < steps) sl::save(world, folder.path() / "saved", {tables, adamw});
      sl::export_weights(world, folder.path() / "out", tables);
    });
    return sl::TensorFiles{folder.path() / "out"}.checksum();
  };

  std::string const unbroken = train(1, sl::TableSharding::table_wise, 0, steps);
  for (Start const& start : starts) {
    CAPTURE(start.name);
    std::vector const values =
        read_whole<float>(sl::TensorFiles{folder.path() / "out"}, start.name);
    CHECK(std::count(values.begin(), values.begin() + width, start.value) == width);
    double const mean =
        std::accumulate(values.begin() + width, values.end(), 0.0) / ((rows - 1) * width);
    // Under a constant gradient, each of Adam's steps is the rate. This is over four deviations.
    CHECK(std::abs((start.value - mean) / (steps * start.lr) - 1) < 0.15);
  }
  for (std::size_t i = 0; i < all_shardings.size(); ++i) {
    train(2, all_shardings[i], 0, 2);
    CHECK(train(3, all_shardings[(i + 1) % all_shardings.size()], 2, steps) == unbroken);
  }
}

}  // namespace
}  // namespace test::formats
