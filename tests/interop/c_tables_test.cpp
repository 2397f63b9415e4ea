#include "interop/c_support.hpp"
#include "support/foreign_tensor.hpp"

namespace {

using test::CNet;
using test::fails;
using test::Owned;
using test::succeeds;

std::array<char const*, 3> const table_keys{"users", "seen", "liked"};

std::array<shardlib_table, 2> c_tables() {
  std::array<shardlib_table, 2> both{};
  both[0].name = "users";
  both[0].rows = 101;
  both[0].width = 5;
  both[0].pooling = SHARDLIB_POOL_NONE;
  both[0].shardings = SHARDLIB_ROW_WISE;
  both[1].name = "films";
  both[1].rows = 37;
  both[1].width = 8;
  both[1].dtype = SHARDLIB_BFLOAT16;
  both[1].pooling = SHARDLIB_POOL_MEAN;
  both[1].features = &table_keys[1];
  both[1].feature_count = 2;
  both[1].init = SHARDLIB_INIT_NORMAL;
  both[1].second = 2;
  both[1].shardings = SHARDLIB_COLUMN_WISE;
  both[1].min_partition = 4;
  both[1].ids_per_bag = 3;
  both[1].rule = SHARDLIB_ROWS_ADAM;
  return both;
}

sl::Tables cpp_tables() {
  return {{.name = "users",
           .rows = 101,
           .width = 5,
           .pooling = sl::Pooling::none,
           .constraints = {.shardings = {sl::TableSharding::row_wise}}},
          {.name = "films",
           .rows = 37,
           .width = 8,
           .dtype = sl::DType::bfloat16,
           .pooling = sl::Pooling::mean,
           .features = {"seen", "liked"},
           .init = sl::init::Normal{0, 2},
           .constraints = {.shardings = {sl::TableSharding::column_wise},
                           .ids_per_bag = {3},
                           .min_partition = 4,
                           .optimizer = sl::StateSize::of<sl::rows::Adam>()}}};
}

std::vector<std::byte> bytes_in_tables(test::Group const& world, shardlib_tables tables) {
  shardlib_shard const* shards = nullptr;
  std::size_t count = 0;
  succeeds(shardlib_tables_begin_access(tables, nullptr, &shards, &count));
  auto bytes = test::bytes_in(world, {shards, count});
  succeeds(shardlib_tables_end_write(tables, nullptr));
  return bytes;
}

/// Gives the output as its own gradient, and returns it.
std::vector<float> echo(test::Group const& world, float const* output, float* gradient,
                        sl::Index count) {
  std::vector<float> values = test::download(world, output, count);
  test::upload(world, gradient, values);
  world.synchronize(world.stream());
  return values;
}

/// Trains tables and a model together in both languages, and loads C's checkpoint into C++.
template <class Rule>
void check_tables(test::Group const& world, std::string const& folder,
                  shardlib_sparse_options sparse, Rule const& rule, double lr) {
  CNet<> const net{world};
  shardlib_tables_options options{};
  options.seed = 4;
  options.planner.backward_wire = SHARDLIB_WIRE_FP16;
  options.planner.backward_scale = 8;
  shardlib_parameter_group const faster{"films", SHARDLIB_SETS_LR, 3, 0, {}};
  sparse.groups = &faster;
  sparse.group_count = 1;
  Owned<shardlib_tables> c;
  Owned<shardlib_lookup> c_lookup;
  std::array<Owned<shardlib_optimizer>, 2> c_optimizers;
  succeeds(shardlib_tables_create(net.group, c_tables().data(), 2, &options, &c));
  succeeds(shardlib_lookup_create(c, &c_lookup));
  succeeds(shardlib_optimizer_create(net.fsdp, nullptr, &c_optimizers[0]));
  succeeds(shardlib_optimizer_create_sparse(c, &sparse, &c_optimizers[1]));

  sl::FullySharded<sl::FullPrecision, test::Place> model{world, test::net_model(),
                                                         test::net_wrap()};
  auto tables = sl::maybe_shard(
      world, cpp_tables(), {.planner = {.backward = {sl::Wire::fp16, 8}}, .tables = {.seed = 4}});
  sl::Lookup lookup{tables};
  sl::AdamW adamw{model};
  sl::SparseOptimizer rows{
      tables,
      rule,
      {.lr = lr, .weight_decay = sparse.weight_decay, .groups = {{sl::name_contains("films"), 3}}}};

  std::vector<std::string> const keys{table_keys.begin(), table_keys.end()};
  std::vector<sl::Index> const lengths{1, 1, 3, 0, 1, 2};
  std::vector<sl::Index> const offsets{0, 1, 2, 5, 5, 6, 8};
  std::vector<float> const weights{1, 2, 3, 4, 5, 6, 7, 8};
  for (int step = 0; step < 2; ++step) {
    test::NetBatch const batch{world.rank(), step};
    std::vector<sl::Index> const ids{7, 100 - world.rank(), 5, 6, 36, 5, step, 9};
    bool const has_data = world.rank() != 1;
    shardlib_bags bags{table_keys.data(), 3,       2, nullptr, nullptr, ids.data(), 8,
                       weights.data(),    nullptr, {}};
    if (step == 0) {
      bags.lengths = lengths.data();
      succeeds(shardlib_lookup_forward(c_lookup, has_data ? &bags : nullptr, nullptr));
    } else {
      bags.offsets = offsets.data();
      succeeds(shardlib_lookup_send_ids(c_lookup, has_data ? &bags : nullptr));
      succeeds(shardlib_lookup_look_up(c_lookup));
      succeeds(shardlib_lookup_return_rows(c_lookup, nullptr));
    }
    succeeds(shardlib_lookup_acquire_gradients(c_lookup, nullptr));
    std::vector<std::vector<float>> outputs;
    for (char const* const feature : {static_cast<char const*>(nullptr), "users"}) {
      shardlib_rows output{};
      shardlib_rows gradient{};
      succeeds(shardlib_lookup_output(c_lookup, feature, &output));
      succeeds(shardlib_lookup_gradient(c_lookup, feature, &gradient));
      CHECK((output.rows == (has_data ? 2 : 0) && output.width == (feature == nullptr ? 16 : 5)));
      outputs.push_back(echo(world, output.data, gradient.data, output.rows * output.pitch));
    }
    net.backward(batch);
    succeeds(shardlib_tables_begin_backward_pass(c, batch.weight(), nullptr, 1, nullptr));
    succeeds(shardlib_lookup_backward(c_lookup, nullptr));
    std::array<shardlib_optimizer, 2> const both{c_optimizers[0], c_optimizers[1]};
    shardlib_clip const clip{1, SHARDLIB_NORM_L2, 0, {}};
    shardlib_step_report report{};
    succeeds(shardlib_step_together(both.data(), 2, &clip, nullptr, &report));

    auto const output =
        lookup.forward(has_data ? sl::KeyedJagged{keys, lengths, ids, weights} : sl::KeyedJagged{},
                       world.stream());
    auto const gradient = lookup.gradients(world.stream());
    CHECK(outputs[0] ==
          echo(world, output.pooled().data(), gradient.pooled().data(), output.pooled().size()));
    CHECK(outputs[1] ==
          echo(world, output["users"].data, gradient["users"].data, has_data ? 10 : 0));
    test::net_backward(model, batch);
    tables.begin_backward_pass({batch.weight()}, world.stream());
    lookup.backward(world.stream());
    auto const expected =
        sl::step(std::tie(adamw, rows), sl::ClipOptions{1}, world.stream()).read();
    CHECK((report.grad_norm == expected.grad_norm && report.updates == step + 1));
  }
  CHECK(bytes_in_tables(world, c) == test::bytes_in(world, tables));
  CHECK(net.bytes() == test::bytes_in(world, model));

  Owned<shardlib_state> const state{net.state()};
  succeeds(shardlib_state_add_tables(state, c));
  c.reset();  // its lookup, its optimizer and the state keep it
  for (auto const& each : c_optimizers) succeeds(shardlib_state_add_optimizer(state, each));
  succeeds(shardlib_save(state, folder.c_str(), nullptr));
  auto const saved = std::pair{test::bytes_in(world, tables), test::bytes_in(world, rows)};
  sl::load(world, folder, {model, tables, adamw, rows});
  CHECK(saved == std::pair{test::bytes_in(world, tables), test::bytes_in(world, rows)});
}

}  // namespace

TEST_CASE("C's tables step and save beside a model, with the bits of C++") {
  test::ScratchFolder const scratch;
  std::string const folder = scratch.path() / "tables";
  test::once_on_ranks(3, [&](test::Group& world) {
    check_tables(world, folder, {}, sl::rows::RowwiseAdagrad{}, 0.01);
    check_tables(
        world, folder,
        {SHARDLIB_ROWS_ADAM, 0, 0.5, 0.25, SHARDLIB_OFF, 0.5, 1e-3, nullptr, 0, nullptr, 0, {}},
        sl::rows::Adam{0, 0.5, 1e-3}, 0.5);
  });
  test::once_on_ranks(1, [&](test::Group& world) {
    std::string const alone = folder + "-alone";
    check_tables(world, alone, {SHARDLIB_ROWS_SGD, 0, 2, 0, 0, 0, 0, nullptr, 0, nullptr, 0, {}},
                 sl::rows::Sgd{}, 2);
    check_tables(world, alone,
                 {SHARDLIB_ROWS_ADAGRAD, 0, 2, 0, 0, 0, 1, nullptr, 0, nullptr, 0, {}},
                 sl::rows::Adagrad{1}, 2);
  });
}

TEST_CASE("C plans as C++ does, and shards by a saved plan") {
  test::ScratchFolder const scratch;
  std::string const file = scratch.path() / "plan.json";
  shardlib_planner_options const planning{
      2, 1, 1, 64, 3, 1 << 30, 1000, SHARDLIB_OFF, SHARDLIB_WIRE_BF16, 0, 0, 0, 0, 0, 0, {}};
  sl::EmbeddingPlan const expected =
      sl::plan_tables(cpp_tables(), {2, 1, 64, 3, true, 1 << 30, 0, 1000, {sl::Wire::bf16}});
  Owned<shardlib_plan> plan;
  char const* text = "";
  succeeds(shardlib_plan_tables(c_tables().data(), 2, &planning, &plan));
  succeeds(shardlib_plan_describe(plan, &text));
  CHECK(text == to_string(expected));
  succeeds(shardlib_plan_save(plan, file.c_str()));
  test::once_on_ranks(2, [&](test::Group& world) {
    Owned<shardlib_group> const group{sl::to_c(world)};
    Owned<shardlib_plan> loaded;
    Owned<shardlib_plan> followed;
    Owned<shardlib_tables> tables;
    succeeds(shardlib_plan_load(file.c_str(), &loaded));
    shardlib_tables_options options{};
    options.plan = loaded;
    succeeds(shardlib_tables_create(group, c_tables().data(), 2, &options, &tables));
    succeeds(shardlib_tables_plan(tables, &followed));
    CHECK(sl::detail::c::object_of<shardlib_plan>(followed)->plan == expected);
  });
}

TEST_CASE("bad tables and bags from C on one rank are refused on all") {
  test::once_on_ranks(2, [](test::Group& world) {
    constexpr int usage = SHARDLIB_ERROR_USAGE;
    Owned<shardlib_group> const group{sl::to_c(world)};
    Owned<shardlib_tables> tables;
    auto const refuses = [&](auto spoil, std::string_view cause) {
      auto declared = c_tables();
      if (world.rank() == 1) spoil(declared[0]);
      fails(shardlib_tables_create(group, declared.data(), 2, nullptr, &tables), usage, {cause});
    };
    refuses([](shardlib_table& table) { table.name = nullptr; }, "`table.name` is null");
    refuses([](shardlib_table& table) { table.pooling = 3; }, "shardlib_pooling 3");
    refuses([](shardlib_table& table) { table.shardings = 128; }, "the shardings 128");
    refuses([](shardlib_table& table) { table.homes = 8; }, "the homes 8");
    refuses([](shardlib_table& table) { table.second = 1; }, "Set `init`");
    succeeds(shardlib_tables_create(group, c_tables().data(), 2, nullptr, &tables));

    shardlib_sparse_options sparse{};
    shardlib_optimizer unmade{};
    sparse.beta1 = 0.5;
    fails(shardlib_optimizer_create_sparse(tables, &sparse, &unmade), usage, {"has no betas"});

    Owned<shardlib_lookup> lookup;
    shardlib_rows rows{};
    succeeds(shardlib_lookup_create(tables, &lookup));
    std::array<sl::Index, 3> const ones{1, 1, 1};
    shardlib_bags bags{table_keys.data(), 3, 1,       ones.data(), nullptr,
                       nullptr,           3, nullptr, nullptr,     {}};
    fails(shardlib_lookup_forward(lookup, world.rank() == 1 ? &bags : nullptr, nullptr), usage,
          {world.rank() == 1 ? "`bags.ids` is null" : "rank 1"});
    fails(shardlib_lookup_output(lookup, nullptr, &rows), usage, {"Call shardlib_lookup_forward"});
    bags.ids = ones.data();
    succeeds(shardlib_lookup_forward(lookup, &bags, nullptr));
    fails(shardlib_lookup_output(lookup, "films", &rows), usage, {"no feature 'films'"});
    fails(shardlib_lookup_gradient(lookup, "seen", &rows), usage, {"acquire_gradients first"});
  });
}

TEST_CASE("a framework writes the rows of a table, and takes the gradient of those that are used") {
  test::once_on_ranks(3, [](test::Group& world) {
    constexpr int usage = SHARDLIB_ERROR_USAGE;
    auto const rank = static_cast<std::size_t>(world.rank());
    Owned<shardlib_group> const group{sl::to_c(world)};
    Owned<shardlib_tables> tables;
    Owned<shardlib_lookup> lookup;
    shardlib_table declared = c_tables()[0];
    declared.rows = 4;  // so the last rank has none
    declared.width = 2;
    declared.pooling = SHARDLIB_POOL_SUM;
    succeeds(shardlib_tables_create(group, &declared, 1, nullptr, &tables));
    succeeds(shardlib_lookup_create(tables, &lookup));
    auto const write = [&](DLManagedTensor* lent, std::vector<float> const& values) {
      sl::DLPackTensor const owner{lent};
      auto const view = sl::view_of_dlpack<float, test::Place>(lent->dl_tensor);
      REQUIRE(view.size() == std::ssize(values));
      test::upload(world, view.data(), values);
      world.synchronize(world.stream());
    };
    using ByRank = std::array<std::vector<float>, 3>;

    shardlib_shard const* shards = nullptr;
    std::size_t blocks = 0;
    shardlib_shard shard{};
    DLManagedTensor* lent = nullptr;
    std::int64_t count = 0;
    succeeds(shardlib_tables_begin_access(tables, nullptr, &shards, &blocks));
    fails(shardlib_tables_count_touched_rows(tables, 0, &count), usage, {"keep_gradients first"});
    fails(shardlib_tables_shard_to_dlpack(tables, 1, &shard, &lent), usage, {"no block 1"});
    succeeds(shardlib_tables_keep_gradients(tables));
    succeeds(shardlib_tables_shard_to_dlpack(tables, 0, &shard, &lent));
    CHECK(shard.offsets[0] == (rank == 1 ? 2 : 0));
    write(lent, ByRank{{{1, 2, 3, 4}, {5, 6, 7, 8}, {}}}[rank]);
    succeeds(shardlib_tables_end_write(tables, nullptr));

    std::array<sl::Index, 3> const ids{3, 0, rank == 0 ? 3 : 2};
    std::array<sl::Index, 2> const lengths{2, 1};
    shardlib_bags const bags{table_keys.data(), 1, 2,       lengths.data(), nullptr,
                             ids.data(),        3, nullptr, nullptr,        {}};
    succeeds(shardlib_lookup_forward(lookup, rank == 1 ? nullptr : &bags, nullptr));
    succeeds(shardlib_lookup_output_to_dlpack(lookup, &lent));
    CHECK(test::values_of(
              world, sl::DLPackTensor { lent } -> dl_tensor) ==
          ByRank{{{8, 10, 7, 8}, {}, {8, 10, 5, 6}}}[rank]);
    succeeds(shardlib_lookup_acquire_gradients(lookup, nullptr));
    succeeds(shardlib_lookup_gradient_to_dlpack(lookup, &lent));
    write(lent, ByRank{{{1, 2, 4, 8}, {}, {16, 32, 64, 128}}}[rank]);
    succeeds(shardlib_lookup_backward(lookup, nullptr));

    fails(shardlib_tables_count_touched_rows(tables, 0, &count), usage, {"begin_access first"});
    succeeds(shardlib_tables_begin_access(tables, nullptr, &shards, &blocks));
    succeeds(shardlib_tables_count_touched_rows(tables, 0, &count));
    auto const rows = test::upload(world, std::vector<sl::Index>(2));
    auto const numbers = sl::to_dlpack<test::Place>(
        sl::TensorView<sl::Index>{const_cast<sl::Index*>(rows.data()), {count}}, nullptr);
    test::ForeignTensor const sums{
        world, {count, 2}, std::vector<float>(static_cast<std::size_t>(2 * count))};
    test::ForeignTensor const too_long{world, {3, 2}, std::vector<float>(6)};
    auto const copy_into = [&](test::ForeignTensor const& room) {
      return shardlib_tables_copy_gradient(tables, 0, &numbers->dl_tensor, &room.managed.dl_tensor,
                                           nullptr);
    };
    fails(copy_into(too_long), SHARDLIB_ERROR_SHAPE, {"gradient has the shape"});
    succeeds(copy_into(sums));
    CHECK(test::download(world, rows.data(), count) ==
          std::array<std::vector<sl::Index>, 3>{{{0}, {0, 1}, {}}}[rank]);
    CHECK(test::values_of(world, sums.managed.dl_tensor) ==
          ByRank{{{17, 34}, {64, 128, 21, 42}, {}}}[rank]);
    succeeds(shardlib_tables_clear_gradients(tables, nullptr));
    succeeds(shardlib_tables_count_touched_rows(tables, 0, &count));
    CHECK(count == 0);
  });
}

TEST_CASE("C's bags may be in the device's memory, and its tables at home behind that") {
  test::once_on_ranks(2, [](test::Group& world) {
    Owned<shardlib_group> const group{sl::to_c(world)};
    Owned<shardlib_tables> tables;
    Owned<shardlib_lookup> lookup;
    shardlib_table declared = c_tables()[0];
    declared.width = 1;
    declared.homes = SHARDLIB_HOME_HOST | SHARDLIB_HOME_FILE;
    shardlib_tables_options options{};
    options.folder = ".";  // the folder for temporary files may be in memory
    succeeds(shardlib_tables_create(group, &declared, 1, &options, &tables));
    succeeds(shardlib_lookup_create(tables, &lookup));

    shardlib_shard const* shards = nullptr;
    std::size_t blocks = 0;
    shardlib_shard shard{};
    DLManagedTensor* lent = nullptr;
    succeeds(shardlib_tables_begin_access(tables, nullptr, &shards, &blocks));
    world.synchronize(world.stream());
    succeeds(shardlib_tables_shard_to_dlpack(tables, 0, &shard, &lent));
    sl::DLPackTensor const home{lent};
    REQUIRE((lent->dl_tensor.device.device_type == kDLCPU && shard.on_device == 0));
    for (sl::Index row = 0; row < shard.count; ++row)
      static_cast<float*>(lent->dl_tensor.data)[row] = static_cast<float>(shard.offsets[0] + row);
    succeeds(shardlib_tables_end_write(tables, nullptr));

    auto const ids = test::upload(world, std::vector<sl::Index>{100, 3, 51});
    auto const lengths = test::upload(world, std::vector<sl::Index>{2, 1});
    shardlib_bags const bags{table_keys.data(), 1, 2,       lengths.data(), nullptr,
                             ids.data(),        3, nullptr, nullptr,        {}};
    auto const output = [&] {
      shardlib_rows rows{};
      succeeds(shardlib_lookup_output(lookup, "users", &rows));
      return test::download(world, rows.data, rows.rows);
    };
    succeeds(shardlib_lookup_forward(lookup, &bags, nullptr));
    CHECK(output() == std::vector<float>{100, 3, 51});
    succeeds(shardlib_lookup_send_ids_after(lookup, &bags, nullptr));
    succeeds(shardlib_lookup_look_up(lookup));
    succeeds(shardlib_lookup_return_rows(lookup, nullptr));
    CHECK(output() == std::vector<float>{100, 3, 51});
  });
}
