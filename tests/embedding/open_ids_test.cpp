#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/embedding/dense_tables.hpp>
#include <shardlib/optim/ema.hpp>
#include <shardlib/tensor/transfer.hpp>

#include "support/open_ids.hpp"

namespace test::open_ids {

TEST_CASE("open ids give away the longest unused rows of the whole table, on any ranks") {
  ScratchFolder const scratch;
  auto const play = [](Group const& world, RunOptions const& options, int steps) {
    Run run{world, options};
    std::array const turns{&run.lookup, &run.other};
    run.admit(run.lookup, batch_of(0, options.rows));
    for (int step = 0; step < steps; ++step) {
      run.admit(*turns[(step + 1) % 2], batch_of(step + 1, options.rows));
      run.finish(*turns[step % 2], batch_of(step, options.rows));
      if (step % 5 == 4) run.check_all();
    }
    CHECK(run.model.counts.evictions > options.rows / 4);
  };
  on_ranks(2, [&](Group& world) { play(world, {9}, 15); });
  for (int const ranks : rank_counts()) {
    once_on_ranks(ranks, [&](Group& world) {
      play(world, {1201}, 15);
      play(world, {5, sl::TableSharding::table_wise}, 15);
      play(world,
           {.rows = 37, .sharding = sl::TableSharding::table_row_wise, .folder = scratch.path()},
           15);
    });
  }
}

TEST_CASE("ranks agree on the oldest of more open ids than one round can show") {
  once_on_ranks(3, [](Group& world) {
    Run run{world, {4001}};
    for (Index const first : {0, 1900, 3500, 1000, 6000})
      run.admit(run.lookup, ids_from(first, 2003));
    run.check_all();
  });
}

TEST_CASE("the first values of open ids follow the table's init, with no tie between columns") {
  once_on_ranks(1, [](Group& world) {
    constexpr Index count = 4000;
    sl::Tables const declared{{.name = "t",
                               .rows = count,
                               .width = 2,
                               .pooling = sl::Pooling::none,
                               .init = sl::init::Normal{5, 2},
                               .open_ids = true}};
    ShardedTables tables = sl::maybe_shard(world, declared);
    Lookup lookup{tables};
    Floats const values = download(
        world, lookup.forward(Bags{{"t"}, {count}, ids_from(0, count)}, world.stream())["t"]);
    double mean = 0;
    double variance = 0;
    double covariance = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      mean += values[i] / (2 * count);
      variance += (values[i] - 5) * (values[i] - 5) / (2 * count);
      covariance += (values[i] - 5) * (values[i ^ 1] - 5) / (2 * count);
    }
    CHECK(std::abs(mean - 5) < 0.1);
    CHECK(std::abs(variance - 4) < 0.3);
    CHECK(std::abs(covariance) < 0.3);
  });
}

TEST_CASE("open ids keep their bits on any ranks, in narrow rows and in the norm") {
  SharedArray<float> first{16 * width + 1};
  for (int const ranks : rank_counts()) {
    once_on_ranks(ranks, [&](Group& world) {
      Run run{world, {.rows = 21, .dtype = sl::DType::bfloat16}};
      double norm = 0;
      for (int step = 0; step < 12; ++step) {
        run.send(run.lookup, batch_of(step, 21));
        run.read(run.lookup);
        run.backward(run.lookup, batch_of(step, 21));
        norm += sl::step(run.adagrad, sl::Clip<sl::L2>{0.5}, world.stream()).read().grad_norm;
      }
      CHECK(run.tables.id_counts("t").evictions > 0);
      Ids all;  // every rank asks for each of them
      for (Index const id : batch_of(11, 21)) all.insert(all.end(), std::size_t(ranks), id);
      run.send(run.evaluation, all);
      Floats found = run.read(run.evaluation);
      found.resize(first.size());
      found.back() = float(norm);
      if (ranks == 1) std::ranges::copy(found, first.begin());
      CHECK(same_bits(found, first));
    });
  }
}

TEST_CASE("rows that are in use are never given away, and a refused batch changes nothing") {
  once_on_ranks(3, [](Group& world) {
    Run run{world, {10}};
    auto const check_refused = [&](Ids const& ids, std::string_view need) {
      check_throws<sl::UsageError>([&] { run.send(run.other, ids); }, {"'t' holds 10 ids", need});
      run.check_all();
    };
    run.train(ids_from(0, 10));
    check_refused(ids_from(5, 11), "needs 11");
    run.admit(run.lookup, ids_from(20, 6));
    check_refused(ids_from(30, 5), "awaits its backward");
    run.read(run.lookup);
    run.backward(run.lookup, ids_from(20, 6));
    check_refused(ids_from(24, 7), "needs 11");
    run.admit(run.other, ids_from(24, 6));
    sl::step(run.adagrad, sl::NoClip{}, world.stream());
    run.model.step(ids_from(20, 6));
    run.finish(run.other, ids_from(24, 6));

    // An evaluation holds nothing, and sees what has happened since it was sent.
    run.send(run.evaluation, ids_from(20, 10));
    run.train(ids_from(26, 8));
    run.model.check(run.own(ids_from(20, 10)), run.read(run.evaluation));

    // Nor does a lookup that is gone, or that later ones have overtaken.
    for (Index first = 40; first < 70; first += 10) {
      Lookup brief{run.tables};
      run.admit(brief, ids_from(first, 10));
    }
    for (Index const later : {2, 8}) {
      run.admit(run.other, ids_from(later * 100, 4));
      run.read(run.other);
      run.train(ids_from(70, 2));
      run.train(ids_from(80, later));
      if (later == 2) run.finish(run.other, ids_from(200, 4));
    }
    check_throws<sl::UsageError>([&] { run.backward(run.other, ids_from(800, 4)); }, {"sooner"});
    run.check_all();
  });
}

TEST_CASE("a block whose share of the ids is too large gives away its own longest unused") {
  once_on_ranks(2, [](Group& world) {
    Run run{world, {1000}};
    auto const layout =
        sl::detail::layout_of(run.tables.tables().all()[2], run.tables.plan().tables[2], 2);
    Ids ids;
    for (Index id = 0; std::ssize(ids) < 900; ++id) {
      if (layout.row_cut().block_of(id) == 0) ids.push_back(id);
    }
    check_throws<sl::UsageError>([&] { run.send(run.lookup, ids); }, {"one block of", "needs 900"});
    run.model.limit = layout.most_ids();
    for (auto first = ids.begin(); first != ids.end(); first += 300)
      run.train({first, first + 300});
    run.check_all();
  });
}

TEST_CASE("a full table of open ids is saved by id, and goes on alike on any ranks") {
  static constexpr Index rows = 301;
  ScratchFolder const scratch;
  auto const path = scratch.path() / "full";
  auto const go_on = [](Run& run) {
    run.check_all();
    for (int step = 0; step < 4; ++step) run.train(batch_of(step, rows));
    run.check_all();
  };
  auto const history = [](auto const& train) {
    for (Index first = 0; first < 500; first += 100) train(ids_from(first, 130));
  };
  once_on_ranks(4, [&](Group& world) {
    Run run{world, {rows}};
    history([&](Ids const& ids) {
      run.admit(run.lookup, ids);
      sl::save(world, path, {run.tables, run.adagrad});  // with a batch in flight
      run.finish(run.lookup, ids);
    });
    sl::save(world, path, {run.tables, run.adagrad});
    sl::load(world, path, {run.tables, run.adagrad});
    go_on(run);
  });
  auto const replay = [&](Run& run) {
    run.model = {rows};
    history([&](Ids const& ids) {
      run.model.admit(ids);
      run.model.step(ids);
    });
  };
  for (int const ranks : rank_counts()) {
    once_on_ranks(ranks, [&](Group& world) {
      Run run{world, {.rows = rows, .folder = ranks == 3 ? scratch.path() : ""}};
      std::array<sl::State, 2> const parts{run.tables, run.adagrad};
      run.train(ids_from(-50, 100));
      run.send(run.other, ids_from(7, 9));
      for (int const part : {ranks % 2, 1 - ranks % 2})
        sl::load(world, path, parts[part], {.strict = false});
      replay(run);
      run.model.admit(ids_from(7, 9));  // the batch that was sent ahead asks again
      run.finish(run.other, ids_from(7, 9));
      go_on(run);

      // Without its optimizer, the table has ids that the optimizer's state is not of.
      sl::load(world, path, run.tables, {.strict = false});
      replay(run);
      for (auto& [id, row] : run.model.rows) row.sum = 0;
      go_on(run);
      sl::load(world, path, run.adagrad, {.strict = false});
      check_throws<sl::UsageError>([&] { run.check_all(); }, {"state of other ids"});
    });
  }
  once_on_ranks(2, [&](Group& world) {
    Run larger{world, {2 * rows}};
    auto const as_saved = [](sl::Listing& listing) {
      listing.trim("t", 0, rows);
      listing.trim("wide", 0, rows + 3);
    };
    sl::load(world, path, sl::mapped({larger.tables, larger.adagrad}, as_saved));
    replay(larger);
    larger.model.limit = 2 * rows;
    go_on(larger);
  });
}

TEST_CASE("the rows of open ids go nowhere without those ids") {
  ScratchFolder const scratch;
  once_on_ranks(2, [&](Group& world) {
    Run run{world, {11}};
    Run copy{world, {11, sl::TableSharding::table_wise}};
    Run plain{world, {.rows = 11, .is_open = false}};
    run.train(ids_from(-3, 9));
    run.train(ids_from(100, 4));
    sl::Transfer{world, {run.tables, run.adagrad}, {copy.tables, copy.adagrad}}.run(world.stream());
    copy.model = run.model;
    copy.train(ids_from(2, 5));
    copy.check_all();

    sl::StateDict dict =
        sl::state_dict(world, sl::in_view({sl::ViewKind::full, false, true}, run.tables));
    auto const array = [&](char const* name) {
      return static_cast<Index*>(dict.tensors.at(name).data.get());
    };
    for (Index row = 0; row < 11; ++row) {
      Index const id = array("t.open_ids")[row];
      auto const* const values = static_cast<float*>(dict.tensors.at("t").data.get()) + row * width;
      CHECK(array("t.last_uses")[row] == run.model.rows.at(id).last_use);
      run.model.check({id}, {values, values + width});
    }

    auto const is_t = [](sl::TensorInfo const& tensor) { return tensor.name == "t"; };
    auto const refused = [](std::function<void()> const& use) {
      check_throws<sl::UsageError>(use, {"open ids"});
    };
    refused([&] { sl::load_state_dict(world, dict, plain.tables, {.strict = false}); });
    refused([&] {
      sl::load_state_dict(world, sl::state_dict(world, plain.tables), run.tables,
                          {.strict = false});
    });
    refused([&] { sl::Transfer{world, run.tables, plain.tables}.run(world.stream()); });
    refused([&] { static_cast<void>(sl::state_dict(world, sl::selected(run.tables, is_t))); });
    refused([&] { sl::Ema const ema{run.tables}; });
    refused([&] { static_cast<void>(plain.tables.id_counts("t")); });
    refused([&] { Run::make(world, {11, sl::TableSharding::column_wise}); });
    refused([&] {
      ShardedTables tables = Run::make(world, {11});
      sl::DenseTables const dense{tables};
    });
    check_throws<sl::UsageError>([&] { run.evaluation.backward(world.stream()); }, {"evaluation"});
    check_throws<sl::MismatchError>(
        [&] { run.send(world.rank() == 0 ? run.lookup : run.evaluation, {1}); }, {"evaluation"});
    run.check_all();

    array("t.open_ids")[0] = array("t.open_ids")[10];
    sl::load_state_dict(world, dict, copy.tables);
    check_throws<sl::FileError>([&] { copy.check_all(); }, {"'t'", "twice"});
    sl::export_weights(world, scratch.path() / "export", run.tables);
    sl::load(world, scratch.path() / "export", copy.tables);
    copy.model = run.model;
    copy.check_all();
  });
}

}  // namespace test::open_ids
