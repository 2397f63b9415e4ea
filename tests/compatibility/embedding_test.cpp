#include <fstream>

#include "common.hpp"

namespace pin {
namespace {

using sl::TableSharding;

static_assert(are_first(sl::Pooling::sum, sl::Pooling::mean, sl::Pooling::none));
static_assert(are_first(TableSharding::data_parallel, TableSharding::table_wise,
                        TableSharding::row_wise, TableSharding::column_wise,
                        TableSharding::table_row_wise));
static_assert(sl::to_string(TableSharding::row_wise) == "row_wise");
static_assert(are_first(sl::rows::Decay::none, sl::rows::Decay::l2, sl::rows::Decay::decoupled));

/// Every weight is 1 in "users", and 2 in "items".
sl::Tables users_and_items() {
  sl::TableConstraints const constraints{
      .shardings = {TableSharding::row_wise},
      .ids_per_bag = {2},
      .min_partition = 4,
      .is_weighted = true,
      .optimizer = sl::StateSize{.per_element = 0, .per_row = 1}};
  sl::Tables tables{sl::Table{.name = "users",
                              .rows = 6,
                              .width = 4,
                              .dtype = sl::DType::float32,
                              .pooling = sl::Pooling::sum,
                              .features = {"user"},
                              .init = sl::init::Uniform{1, 1},
                              .constraints = constraints}};
  tables.add({.name = "items", .rows = 3, .width = 2, .init = sl::init::Normal{2, 0}});
  return tables;
}

sl::EmbeddingPlan plan_by_hand() {
  return {
      .ranks = 2,
      .tables = {sl::TablePlan{.table = "users", .sharding = TableSharding::row_wise, .ranks = {}},
                 {"items", TableSharding::table_wise, {1}}},
      .forward = {sl::Wire::bf16, 2},
      .backward = {},
      .loads = {}};
}

TEST_CASE("tables and plans") {
  sl::Tables const tables = users_and_items();
  static_assert(sl::Tables::max_width >= 1 << 24);
  sl::Tables::Feature const& feature = tables.features()[1];
  CHECK(feature.name == tables.all()[feature.table].name);
  CHECK(tables.find_table("items") == 1U);
  CHECK(tables.find_feature("user") == 0U);
  CHECK(sl::Tables{}.all().empty());
  CHECK(sl::StateSize::of<sl::rows::Adam>().per_element == 2);

  sl::PlannerOptions const options{
      .ranks = 2,
      .ranks_per_host = 2,
      .micro_batch = 8,
      .accumulation = 1,
      .on_gpu = false,
      .memory_bytes = 1 << 30,
      .reservation = 0.1,
      .dense_bytes = 1000,
      .forward = {},
      .backward = {},
      .bandwidths = sl::Bandwidths{
          .device_memory = 900, .host_memory = 50, .within_host = 600, .between_hosts = 10}};
  sl::EmbeddingPlan const planned = sl::plan_tables(tables, options);
  CHECK(planned.loads.size() == 2);
  CHECK(plan_by_hand().tables.at(0) == sl::TablePlan{"users", TableSharding::row_wise});
  CHECK(!sl::to_string(planned).empty());
  CHECK(sl::estimate_loads(tables, plan_by_hand(), options).at(1).table_bytes >=
        (3 * 4 + 3 * 2) * sizeof(float));
  CHECK(sl::RankLoad{.table_bytes = 3, .lookup_bytes = 4, .cost_ms = 1}.bytes() == 7);

  Scratch const scratch;
  sl::save_plan(scratch / "saved.json", plan_by_hand());
  CHECK(sl::load_plan(scratch / "saved.json") == plan_by_hand());
  std::ofstream{scratch / "text.json"} << sl::to_json(planned);
  CHECK(sl::load_plan(scratch / "text.json") == planned);
}

/// A row rule of the user's: steps that shrink with each update.
struct Shrinking {
  static constexpr char const* name = "shrinking";
  static constexpr std::array element_state{"total"};
  using Coefficients = float;

  [[nodiscard]] static float coefficients(sl::RowRates rates) {
    return static_cast<float>(rates.lr / static_cast<double>(rates.update));
  }
  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* total,
                                      float const& rate) {
    total[0] = total[0] + (gradient * gradient).sqrt();
    weight = weight - gradient * rate;
  }
};

template <class Rule>
constexpr bool has_settings = requires(Rule const& rule) {
  { rule.describe() } -> std::convertible_to<std::string>;
  rule.validate(0.0);
};

TEST_CASE("row rules") {
  using namespace sl::rows;
  using Name = std::string_view;
  static_assert(sl::RowRule<Shrinking> && sl::RowRule<RowwiseAdagrad> && sl::RowRule<Adagrad> &&
                sl::RowRule<Sgd> && sl::RowRule<Adam> && !sl::RowRule<int>);
  static_assert(has_settings<RowwiseAdagrad> && has_settings<Adagrad> && has_settings<Adam>);
  // Checkpoints have these names in their keys.
  static_assert(Name{RowwiseAdagrad::name} == "rowwise_adagrad" &&
                Name{RowwiseAdagrad::row_state} == "row_sum");
  static_assert(Name{Adagrad::name} == "adagrad" && Name{Adagrad::element_state[0]} == "sum");
  static_assert(Name{Sgd::name} == "sparse_sgd" && Sgd::element_state.empty());
  static_assert(Name{Adam::name} == "sparse_adam" && Name{Adam::element_state[1]} == "exp_avg_sq");
  CHECK(Adagrad{.eps = 1}.describe() != Adagrad{}.describe());
  Adam const never_forgetting{.beta1 = 1, .beta2 = 0.5, .eps = 1};
  CHECK_THROWS_AS(never_forgetting.validate(0), sl::UsageError);

  // The mean squared gradient is 4, so the rate of 1 becomes a half.
  RowwiseAdagrad const rule{.eps = 0, .decay = Decay::none};
  RowwiseAdagrad::Coefficients const all =
      rule.coefficients(sl::RowRates{.lr = 1, .weight_decay = 0, .update = 1});
  float weight = 5;
  float sum = 0;
  RowwiseAdagrad::Coefficients const row =
      RowwiseAdagrad::for_row(sum, RowwiseAdagrad::term(weight, 2.0F, all), all);
  RowwiseAdagrad::advance(weight, 2.0F, &sum, row);
  CHECK(weight == 4);
}

TEST_CASE("lookups, and sparse and dense updates") {
  on_ranks(2, [](World& world) {
    auto const stream = world.stream();
    sl::TableOptions const options{.capacity = 100, .seed = 3};
    CHECK(sl::plan_tables(world, users_and_items(), {.micro_batch = 4}).ranks == 2);
    CHECK(sl::ShardedTables<>{world, users_and_items(), plan_by_hand(), options}.weight_bytes() >=
          12 * sizeof(float));
    sl::ShardedTables<sl::Cpu> tables = sl::maybe_shard(
        world, users_and_items(),
        sl::MaybeShardOptions{.plan = plan_by_hand(), .planner = {}, .tables = options});
    static_assert(sl::ShardSource<sl::ShardedTables<>> &&
                  std::is_same_v<sl::ShardedTables<>::Place, sl::Cpu>);
    CHECK(tables.tables().all().size() == 2);
    CHECK(tables.plan() == plan_by_hand());
    CHECK(tables.group() == world);
    CHECK(tables.view() == sl::ViewChoice{});
    CHECK(lists(tables.shards(), "items"));

    sl::SparseOptimizer sparse{
        tables, Shrinking{},
        sl::SparseOptions{
            .lr = 2, .weight_decay = 0, .only = sl::name_contains("users"), .in_backward = false},
        sl::ConstantRate{}};
    sl::DenseTables<sl::Cpu> dense{tables};
    static_assert(sl::ParameterSource<sl::DenseTables<>> &&
                  std::is_same_v<sl::DenseTables<>::Place, sl::Cpu>);
    sl::Sgd sgd{dense, {.lr = 1}};

    // One sample on each rank, with two users and one item.
    Names const keys{"user", "items"};
    Indices const lengths{2, 1};
    Indices const offsets{0, 2, 3};
    Indices const ids{world.rank(), 5, 2};
    Floats const weights{2, 1, 1};
    sl::Lookup<sl::Cpu> lookup{tables};
    sl::Embeddings<float const> const plain =
        lookup.forward({.keys = keys, .ids = ids, .offsets = offsets}, stream);
    CHECK(Floats(plain.pooled().begin(), plain.pooled().end()) == Floats{2, 2, 2, 2, 2, 2});
    lookup.send_ids(sl::KeyedJagged{
        .keys = keys, .lengths = lengths, .ids = ids, .weights = weights, .offsets = {}});
    lookup.look_up();
    sl::RowsView<float const> const users = lookup.return_rows(stream)["user"];
    CHECK(Indices{users.rows, users.width, users.pitch} == Indices{1, 4, 6});
    CHECK(users[0] == users.data);
    CHECK(users[0][3] == 3);
    CHECK(lookup.bytes() > 0);

    sl::Index const version = tables.gradient_version();
    tables.begin_backward_pass({.weight = 3}, stream);
    for (float& each : lookup.gradients(stream).pooled()) each = 1;
    lookup.backward(stream);
    CHECK(tables.has_pending_gradients());
    CHECK(dense.has_pending_gradients());
    CHECK(dense.gradient_version() != version);
    CHECK(sl::step(std::tie(sparse, sgd), sl::NoClip{}).read().total_weight == 6);
    CHECK(tables.gradient_bytes() > 0);
    Floats const after = whole(world, tables, "users");
    CHECK(Floats{after[0], after[8], after[20]} == Floats{-1, 1, -1});
    CHECK(whole(world, tables, "items") == Floats{2, 2, 2, 2, 1, 1});
    CHECK(whole(world, sparse, "users.total")[0] == 1);

    // What an optimizer of the user's would call.
    static_cast<void>(lookup.forward({keys, lengths, ids}));
    tables.begin_backward_pass({.weight = 2}, 1, stream);
    lookup.gradients()["items"][0][1] = 1;
    lookup.backward();
    tables.begin_access(stream);
    dense.begin_access(stream);
    CHECK(tables.totals()->weight == 4);
    CHECK(dense.totals()->weight == 4);
    CHECK(dense.group() == world);
    CHECK(lists(dense.shards(), "items"));
    if (world.rank() == 1) CHECK(static_cast<float*>(dense.parameters()[0].gradient)[5] == 4);
    dense.end_write(stream);
    dense.end_update(stream);
    dense.clear_gradients(stream);
    tables.end_write(stream);
    tables.end_update(stream);
    tables.clear_gradients(stream);
    CHECK(!tables.has_pending_gradients());
  });
}

}  // namespace
}  // namespace pin
