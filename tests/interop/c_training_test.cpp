#include <functional>
#include <numeric>
#include <random>

#include "interop/c_support.hpp"

namespace {

using test::CNet;
using test::fails;
using test::Owned;
using test::succeeds;

constexpr int usage_error = SHARDLIB_ERROR_USAGE;

bool same_report(shardlib_step_report const& c, sl::StepReport const& cpp) {
  return c.updates == cpp.updates && c.lr == cpp.lr && c.total_weight == cpp.total_weight &&
         c.loss_scale == cpp.loss_scale && c.clip_factor == cpp.clip_factor &&
         (c.skipped != 0) == cpp.skipped && (cpp.skipped || c.grad_norm == cpp.grad_norm);
}

}  // namespace

TEST_CASE("C has every sharding option, and zero is its default") {
  auto const described = [](shardlib_fsdp_options const& given) {
    return sl::detail::describe_options(sl::detail::c::sharding_options(given, test::net_model()));
  };
  shardlib_fsdp_options given{};
  sl::ShardingOptions expected;
  CHECK(described(given) == sl::detail::describe_options(expected));
  int missing = 0;
  sl::detail::for_each_option(expected, [&]<class T>(auto const& /*row*/, T& field) {
    field = static_cast<T>(1);
    ++missing;
  });
  sl::detail::for_each_option(given, [&](auto const& /*row*/, auto& field) {
    field = 1;
    --missing;
  });
  given.forward_prefetch = SHARDLIB_OFF;
  expected.forward_prefetch = false;
  CHECK((missing == 0 && described(given) == sl::detail::describe_options(expected)));
}

TEST_CASE("C's groups, rates, no_sync and average have the bits of C++") {
  test::once_on_ranks(3, [](test::Group& world) {
    shardlib_fsdp_options sharding{};
    sharding.seed = 5;
    sharding.reduce_dtype = SHARDLIB_BFLOAT16;
    sharding.copying_gather = 1;
    CNet<sl::bf16> net{world, sharding};
    std::array const groups{shardlib_parameter_group{"h.1.*", SHARDLIB_SETS_LR, 0.5, 0, {}},
                            shardlib_parameter_group{"head", SHARDLIB_SETS_WEIGHT_DECAY, 0, 0, {}}};
    shardlib_optimizer_options dense = shardlib_optimizer_defaults(SHARDLIB_ADAMW);
    dense.lr = dense.weight_decay = 0.25;
    dense.decayed_ndim = 2;
    dense.groups = groups.data();
    dense.group_count = groups.size();
    dense.only = "!h.0.*";
    dense.state_dtype = SHARDLIB_BFLOAT16;
    shardlib_optimizer_options rest = shardlib_optimizer_defaults(SHARDLIB_SGD);
    rest.momentum = 0.5;
    rest.nesterov = 1;
    rest.only = "h.0.*";
    Owned<shardlib_optimizer> c_adamw;
    Owned<shardlib_optimizer> c_sgd;
    Owned<shardlib_ema> c_ema;
    shardlib_ema_options const averaging{0.5, 2, 1, 0, {}};
    succeeds(shardlib_optimizer_create(net.fsdp, &dense, &c_adamw));
    succeeds(shardlib_optimizer_create(net.fsdp, &rest, &c_sgd));
    succeeds(shardlib_ema_create(net.fsdp, &averaging, &c_ema));

    sl::FullySharded<sl::MixedPrecision<sl::bf16, sl::bf16>, test::Place> model{
        world, test::net_model(), test::net_wrap(), {.seed = 5}};
    sl::AdamW adamw{model,
                    {.lr = 0.25,
                     .weight_decay = 0.25,
                     .groups = {{sl::name_contains("bias"), 0.5, 0},
                                {sl::name_contains("h.1"), 0.5},
                                {sl::name_contains("head"), {}, 0}},
                     .only = std::not_fn(sl::name_contains("h.0")),
                     .state_dtype = sl::DType::bfloat16}};
    sl::Sgd sgd{model, {.momentum = 0.5, .nesterov = true, .only = sl::name_contains("h.0")}};
    sl::Ema ema{model, {.decay = 0.5, .unbiased = false, .every = 2}};

    std::array<shardlib_optimizer, 2> const both{c_adamw, c_sgd};
    shardlib_clip const clip{0.5, SHARDLIB_NORM_MAX, 0, {}};
    net.backward({world.rank(), 9});
    succeeds(shardlib_discard_together(both.data(), 2, nullptr));
    for (int step = 0; step < 3; ++step) {
      succeeds(shardlib_fsdp_begin_no_sync(net.fsdp));
      net.backward({world.rank(), step});
      succeeds(shardlib_fsdp_end_no_sync(net.fsdp));
      net.backward({world.rank(), -step});
      shardlib_step_report report{};
      succeeds(shardlib_step_together(both.data(), 2, &clip, nullptr, &report));
      succeeds(shardlib_ema_follow_step(c_ema, c_adamw, nullptr));
      succeeds(shardlib_optimizer_set_lr(c_adamw, 0.125, nullptr));
      succeeds(shardlib_optimizer_set_rates(
          c_sgd, [](void* /*context*/, double first) { return first * 3; }, nullptr, nullptr));

      {
        sl::Scope const unsynced = model.no_sync();
        test::net_backward(model, {world.rank(), step});
      }
      test::net_backward(model, {world.rank(), -step});
      auto const pending =
          sl::step(std::tie(adamw, sgd), sl::ClipOptions{0.5, sl::Norm::max}, world.stream());
      ema.update(pending);
      CHECK(same_report(report, pending.read()));
      adamw.set_rates([](double first) { return first / 2; }, world.stream());
      sgd.set_rates([](double first) { return first * 3; }, world.stream());
    }
    auto const trained = test::bytes_in(world, model);
    auto const averaged =
        ema.swapped_in(world.stream(), [&] { return test::bytes_in(world, model); });
    CHECK((net.bytes() == trained && averaged != trained));

    std::pair seen{&net, std::vector<std::byte>{}};
    auto const look_and_fail = [](void* context) {
      auto& [of, bytes] = *static_cast<decltype(seen)*>(context);
      bytes = of->bytes();
      return shardlib_fsdp_prefetch(of->fsdp, 9);
    };
    fails(shardlib_ema_swapped_in(c_ema, look_and_fail, &seen, nullptr), usage_error,
          {"no unit 9"});
    CHECK((seen.second == averaged && net.bytes() == trained));
    succeeds(shardlib_ema_restore(c_ema, nullptr));
    CHECK(net.bytes() == averaged);
  });
}

TEST_CASE("C trains in fp16, offloaded and with a loss scaler, with the bits of C++") {
  test::once_on_ranks(2, [](test::Group& world) {
    shardlib_fsdp_options sharding{};
    sharding.offload = 1;
    CNet<sl::fp16> net{world, sharding};
    CHECK(net.shards().front().on_device == 0);
    Owned<shardlib_scaler> c_scaler;
    Owned<shardlib_optimizer> c_adamw;
    shardlib_scaler_options const scaling{0, 4, 0.125, 2, {}};
    succeeds(shardlib_scaler_create(net.group, &scaling, &c_scaler));
    succeeds(shardlib_optimizer_create(net.fsdp, nullptr, &c_adamw));
    succeeds(shardlib_optimizer_use_scaler(c_adamw, &c_scaler));

    sl::FullySharded<sl::MixedPrecision<sl::fp16>, test::Place, test::Host> model{
        world, test::net_model(), test::net_wrap()};
    sl::LossScaler scaler{world,
                          {.growth_factor = 4, .backoff_factor = 0.125, .growth_interval = 2}};
    sl::AdamW adamw{model};
    adamw.use(scaler);

    std::vector<double> scales;
    for (int step = 0; step < 4; ++step) {
      float const* scale = nullptr;
      shardlib_step_report report{};
      succeeds(shardlib_scaler_scale(c_scaler, nullptr, &scale));
      net.backward({world.rank(), step, test::download(world, scale, 1)[0]});
      succeeds(shardlib_step(c_adamw, 1, nullptr, &report));
      scales.push_back(report.loss_scale);

      test::net_backward(
          model, {world.rank(), step, test::download(world, scaler.scale(world.stream()), 1)[0]});
      CHECK(same_report(report, sl::step(adamw, sl::ClipOptions{1}, world.stream()).read()));
    }
    CHECK(scales == std::vector<double>{65536, 8192, 8192, 32768});
    CHECK(net.bytes() == test::bytes_in(world, model));
  });
}

TEST_CASE("C writes shards, keeps units gathered and purges them") {
  test::once_on_ranks(3, [](test::Group& world) {
    shardlib_fsdp_options sharding{};
    sharding.copying_gather = sharding.limit_all_gathers = 1;
    CNet<sl::bf16> const net{world, sharding};
    auto const count_up = [&](float from) {
      for (shardlib_shard const& shard : net.shards()) {
        std::vector<float> values(static_cast<std::size_t>(shard.count));
        std::iota(values.begin(), values.end(), from + static_cast<float>(shard.first));
        test::upload(world, static_cast<float*>(shard.data), values);
        world.synchronize(world.stream());
      }
    };
    count_up(1);
    fails(shardlib_fsdp_acquire(net.fsdp, 0, SHARDLIB_FORWARD, nullptr), usage_error,
          {"end_write"});
    count_up(2);
    succeeds(shardlib_fsdp_end_write(net.fsdp, nullptr));
    std::vector<float> expected(133);
    std::iota(expected.begin(), expected.end(), 2.0F);

    succeeds(shardlib_fsdp_begin_keep_gathered(net.fsdp));
    fails(shardlib_fsdp_begin_keep_gathered(net.fsdp), usage_error, {"has begun already"});
    if (world.rank() == 1) CHECK((net.whole(2).back() == 146 && net.whole(1) == expected));
    succeeds(shardlib_fsdp_acquire(net.fsdp, 1, SHARDLIB_FORWARD, nullptr));
    fails(shardlib_fsdp_end_keep_gathered(net.fsdp), usage_error, {"unit 1 is still acquired"});
    DLManagedTensor* lent = nullptr;
    succeeds(shardlib_fsdp_weights_to_dlpack(net.fsdp, 1, &lent));
    succeeds(shardlib_fsdp_release(net.fsdp, 1, nullptr));
    fails(shardlib_fsdp_end_keep_gathered(net.fsdp), usage_error, {"Call its deleter"});
    sl::DLPackTensor{lent}.reset();
    succeeds(shardlib_fsdp_end_keep_gathered(net.fsdp));
    fails(shardlib_fsdp_end_no_sync(net.fsdp), usage_error, {"no_sync has not begun"});
    succeeds(shardlib_fsdp_acquire(net.fsdp, 1, SHARDLIB_FORWARD, nullptr));
    lent = nullptr;
    if (world.rank() == 2) succeeds(shardlib_fsdp_weights_to_dlpack(net.fsdp, 1, &lent));
    succeeds(shardlib_fsdp_release(net.fsdp, 1, nullptr));
    fails(shardlib_fsdp_purge(net.fsdp), usage_error, {"Call its deleter"});
    sl::DLPackTensor{lent}.reset();
    succeeds(shardlib_fsdp_purge(net.fsdp));
    succeeds(shardlib_fsdp_prefetch(net.fsdp, 1));
    CHECK(net.whole(1) == expected);
    succeeds(shardlib_fsdp_begin_no_sync(net.fsdp));  // a model may be destroyed within a scope
  });
}

TEST_CASE("C gathers a frozen tensor in a dtype of its own") {
  test::once_on_ranks(3, [](test::Group& world) {
    Owned<shardlib_group> const group{sl::to_c(world)};
    Owned<shardlib_model> model;
    Owned<shardlib_fsdp> fsdp;
    std::vector<std::uint8_t> expected(251);
    std::iota(expected.begin(), expected.end(), std::uint8_t{3});
    std::int64_t const length = std::ssize(expected);
    std::size_t id = 0;
    succeeds(shardlib_model_create(&model));
    succeeds(shardlib_model_add(model, "adapter", 1, &length, nullptr, &id));
    succeeds(shardlib_model_add_frozen(model, "codes", SHARDLIB_UINT8, 1, &length, &id));
    succeeds(shardlib_fsdp_create(group, model, nullptr, &fsdp));

    shardlib_shard const* shards = nullptr;
    std::size_t count = 0;
    succeeds(shardlib_fsdp_begin_access(fsdp, nullptr, &shards, &count));
    for (shardlib_shard const& shard : std::span{shards, count}) {
      if (shard.dtype != SHARDLIB_UINT8) continue;
      auto const first = expected.begin() + shard.first;
      test::upload(world, static_cast<std::uint8_t*>(shard.data),
                   std::vector<std::uint8_t>(first, first + shard.count));
      world.synchronize(world.stream());
    }
    succeeds(shardlib_fsdp_end_write(fsdp, nullptr));

    DLManagedTensor* lent = nullptr;
    succeeds(shardlib_fsdp_acquire(fsdp, 0, SHARDLIB_FORWARD, nullptr));
    succeeds(shardlib_fsdp_weights_to_dlpack(fsdp, id, &lent));
    sl::DLPackTensor const codes{lent};
    CHECK(test::download(world, sl::view_of_dlpack<std::uint8_t, test::Place>(codes->dl_tensor)) ==
          expected);
    succeeds(shardlib_fsdp_release(fsdp, 0, nullptr));
  });
}

TEST_CASE("bad C options on one rank are refused on all") {
  test::once_on_ranks(2, [](test::Group& world) {
    CNet<> const net{world};
    auto const on_rank_1 = [&](auto bad) { return world.rank() == 1 ? &bad.get() : nullptr; };
    auto const refuses_group = [&](shardlib_parameter_group group, std::string_view cause) {
      shardlib_optimizer_options options = shardlib_optimizer_defaults(SHARDLIB_ADAMW);
      options.groups = &group;
      options.group_count = 1;
      shardlib_optimizer unmade{};
      fails(shardlib_optimizer_create(net.fsdp, on_rank_1(std::ref(options)), &unmade), usage_error,
            {cause});
    };
    refuses_group({"*.bias bais", SHARDLIB_SETS_LR, 1, 0, {}}, "'bais' matches no tensor");
    refuses_group({nullptr, SHARDLIB_SETS_LR, 1, 0, {}}, "`group.patterns` is null");
    refuses_group({" ", SHARDLIB_SETS_LR, 1, 0, {}}, "has no pattern");
    refuses_group({"*", 0, 0, 0, {}}, "`sets` 0");
    refuses_group({"*", SHARDLIB_SETS_LR, 1, 1, {}}, "`sets` 1");

    Owned<shardlib_model> model;
    succeeds(shardlib_model_create(&model));
    auto const refuses_model = [&](int shardlib_fsdp_options::* field, int value,
                                   std::string_view cause) {
      shardlib_fsdp_options options{};
      options.*field = value;
      shardlib_fsdp unmade{};
      fails(shardlib_fsdp_create(net.group, model, on_rank_1(std::ref(options)), &unmade),
            usage_error, {cause});
    };
    refuses_model(&shardlib_fsdp_options::gather_codec, 4, "gather_codec cannot be 4");
    refuses_model(&shardlib_fsdp_options::strategy, -1, "strategy cannot be -1");
    refuses_model(&shardlib_fsdp_options::reduce_dtype, SHARDLIB_INT8, "reduce_dtype is int8");

    shardlib_updater_options updating{};
    shardlib_updater updater{};
    updating.state_count = 1;
    fails(shardlib_updater_create(net.fsdp, on_rank_1(std::ref(updating)), &updater), usage_error,
          {"state_names` is null"});
    updating = {nullptr, 0, {0, 3, 0, {}}, {}};
    fails(shardlib_updater_create(net.fsdp, &updating, &updater), usage_error, {"shardlib_norm 3"});
    fails(shardlib_step_together(nullptr, 1, nullptr, nullptr, nullptr), usage_error,
          {"`optimizers`"});
    fails(shardlib_step_together(nullptr, 0, nullptr, nullptr, nullptr), usage_error,
          {"no optimizer"});
    shardlib_fsdp_options narrow{};
    narrow.gradient_dtype = SHARDLIB_BFLOAT16;
    fails(shardlib_updater_create(CNet<>{world, narrow}.fsdp, nullptr, &updater), usage_error,
          {"needs float32"});
  });
}

TEST_CASE("random lists of patterns pick what their words say") {
  std::mt19937 random{1};
  std::array<std::string, 4> const names{"a", "b.c", "b.d", "e f"};
  // Each word, and a bit for each name that it matches.
  std::array<std::pair<std::string, unsigned>, 7> const words{
      {{"a", 1}, {"b.*", 6}, {"*.[cx]", 2}, {"e?f", 8}, {"*", 15}, {"[", 0}, {"b", 0}}};
  for (int trial = 0; trial < 500; ++trial) {
    std::string text(random() % 2, ' ');
    std::optional<unsigned> picked;
    unsigned left_out = 0;
    for (auto count = random() % 4 + 1; count-- > 0;) {
      auto const& [word, bits] = words.at(random() % words.size());
      bool const excludes = random() % 3 == 0;
      text += (excludes ? "!" : "") + word + std::string(random() % 2 + (count > 0 ? 1 : 0), ' ');
      if (excludes) {
        left_out |= bits;
      } else {
        picked = picked.value_or(0) | bits;
      }
    }
    sl::detail::c::Patterns const patterns{text.c_str(), "text"};
    unsigned found = 0;
    for (std::size_t i = 0; i < names.size(); ++i)
      found |= patterns({names.at(i), {}}) ? 1U << i : 0;
    CHECK_MESSAGE(found == (picked.value_or(15) & ~left_out), text);
  }
}

#ifndef SHARDLIB_C_ON_CUDA
TEST_CASE("C can launch ranks that copy every byte") {
  auto const reads_in_place = [](shardlib_group world, void* result) {
    *static_cast<bool*>(result) = sl::detail::c::object_of(world)->shares_memory();
    return 0;
  };
  shardlib_group_options options{};
  for (bool const expected : {true, false}) {
    bool found = !expected;
    options.zero_copy = expected ? 0 : SHARDLIB_OFF;
    succeeds(shardlib_launch(1, &options, reads_in_place, &found));
    CHECK(found == expected);
  }
  shardlib_group unmade{};
  fails(shardlib_group_connect(&options, &unmade), usage_error, {"copying_gather"});
}
#else
TEST_CASE("C can ask for blocking communicators") {
  shardlib_group_options options{};
  CHECK(!sl::detail::c::group_options<sl::NcclOptions>(&options).blocking);
  options.blocking = 1;
  CHECK(sl::detail::c::group_options<sl::NcclOptions>(&options).blocking);
  succeeds(shardlib_launch(1, &options, [](shardlib_group, void*) { return 0; }, nullptr));
}
#endif
