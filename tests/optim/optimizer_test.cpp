#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/clip.hpp>
#include <shardlib/optim/sgd.hpp>
#include <shardlib/tensor/parameter_list.hpp>

#include <cmath>
#include <limits>
#include <tuple>
#include <vector>

#include "support/harness.hpp"

namespace {

using test::Group;
using test::Index;
using List = sl::ParameterList<test::Place>;

/// An engine's own memory: masters of 1 and the given gradients, off any 16-byte boundary.
struct OwnMemory {
  explicit OwnMemory(Group const& group) : world{group}, list{group} {}

  /// This rank holds `held` of a 1-D tensor.
  template <class Gradient = float>
  void add(std::string const& name, std::vector<float> const& whole, sl::Range held,
           bool primary = true) {
    std::vector<Gradient> values(1);
    for (Index i = held.begin; i < held.end; ++i) values.emplace_back(whole[i]);
    auto const gradient =
        std::make_shared<sl::Buffer<Gradient, test::Place>>(test::upload(world, values));
    gradients.push_back(gradient);
    masters.push_back(test::upload(world, std::vector<float>(values.size(), 1)));
    list.add(name, {std::ssize(whole)}, masters.back().data() + 1, gradient->data() + 1,
             {.part = held, .primary = primary});
  }

  /// Rank r holds element r.
  template <class Gradient = float>
  void add_sharded(std::string const& name, std::vector<float> const& whole) {
    add<Gradient>(name, whole, sl::detail::chunk(std::ssize(whole), 1, world.rank()));
  }

  void add_replicated(std::string const& name, std::vector<float> const& whole) {
    add(name, whole, {0, std::ssize(whole)}, world.rank() == 0);
  }

  [[nodiscard]] float first(std::size_t tensor, bool of_gradient = false) const {
    sl::Parameter const& parameter = list.parameters()[tensor];
    return test::download(
        world, static_cast<float*>(of_gradient ? parameter.gradient : parameter.master.data), 1)[0];
  }

  template <class Policy>
  sl::StepReport clip(Policy rule) {
    return sl::Clipper{list, rule}(world.stream()).read();
  }

  Group world;
  std::vector<sl::Buffer<float, test::Place>> masters;
  std::vector<std::shared_ptr<void>> gradients;
  List list;
};

/// A user's own clip.
struct Halve {
  static sl::Norm norm() { return sl::Norm::l2; }
  SHARDLIB_HOST_DEVICE static double factor(double /*norm*/) { return 0.5; }
};

auto close_to(double value) { return doctest::Approx(value).epsilon(1e-6); }

}  // namespace

TEST_CASE("the clipper counts each element once, and returns the norm before clipping") {
  test::on_ranks(2, [](Group& world) {
    OwnMemory plain{world};
    plain.add_sharded("w", {3, -4});
    CHECK(plain.clip(sl::NoClip{}).grad_norm == 5);
    CHECK(plain.clip(sl::Clip<sl::L2>{6}).clip_factor == 1);
    CHECK(plain.clip(sl::Clip<sl::L2>{1}).grad_norm == 5);
    CHECK(plain.first(0, true) == close_to(world.rank() == 0 ? 0.59999988 : -0.79999984));

    OwnMemory mixed{world};
    mixed.add_sharded("w", {3, 4});
    mixed.add_replicated("b", {12});
    CHECK(mixed.clip(sl::Clip<sl::L2>{6.5}).grad_norm == 13);
    CHECK(mixed.first(1, true) == close_to(6));

    OwnMemory narrow{world};
    narrow.add_sharded<sl::fp16>("w", {300, 400});
    CHECK(narrow.clip(sl::NoClip{}).grad_norm == 500);

    OwnMemory broken{world};
    broken.add_sharded("w", {2, std::numeric_limits<float>::infinity()});
    CHECK(broken.clip(sl::Clip<sl::L2>{1}).skipped);
    if (world.rank() == 0) CHECK(broken.first(0, true) == 2);

    CHECK(OwnMemory{world}.clip(sl::Clip<sl::L2>{1}).grad_norm == 0);
  });
}

TEST_CASE("each kind of norm is measured, clipped or only logged") {
  test::on_ranks(3, [](Group& world) {
    OwnMemory memory{world};
    memory.add_sharded("w", {3, -4});
    auto const own = [&] { return world.rank() == 0 ? memory.first(0, true) : 3.0; };
    CHECK(memory.clip(sl::LogNorm<sl::L1>{}).grad_norm == 7);
    CHECK(memory.clip(sl::LogNorm<sl::L2>{}).grad_norm == 5);
    CHECK(memory.clip(sl::LogNorm<sl::Max>{}).grad_norm == 4);
    CHECK(own() == 3);
    CHECK(memory.clip(sl::Clip<sl::Max>{2}).clip_factor == close_to(0.5));
    CHECK(memory.clip(sl::Clip<sl::L1>{0.35}).grad_norm == close_to(3.5));
    CHECK(memory.clip(sl::ClipOptions{0, sl::Norm::max}).grad_norm == close_to(0.2));
    CHECK(memory.clip(Halve{}).clip_factor == 0.5);

    OwnMemory broken{world};
    broken.add_sharded("w", {3, std::numeric_limits<float>::quiet_NaN()});
    CHECK(std::isnan(broken.clip(sl::LogNorm<sl::Max>{}).grad_norm));
    test::check_throws<sl::NumericError>([&] { broken.clip(sl::Clip<sl::L1>{1, true}); },
                                         {"l1 norm", "nan", "error_if_nonfinite"});
    if (world.rank() == 0) CHECK(broken.first(0, true) == 3);
  });
}

TEST_CASE("several parts make one norm, and a gradient that they share counts once") {
  test::once_on_ranks(2, [](Group& world) {
    OwnMemory one{world};
    OwnMemory other{world};
    one.add_sharded("w", {3, 4});
    other.add_replicated("b", {12});
    sl::Parameter const& shared = one.list.parameters()[0];
    other.list.add("w", {2}, static_cast<float*>(shared.master.data),
                   static_cast<float*>(shared.gradient), {.part = shared.master.part});
    sl::Clipper clipper{std::tie(one.list, other.list), sl::Clip<sl::L2>{6.5}};
    CHECK(clipper(world.stream()).read().grad_norm == 13);
    CHECK(one.first(0, true) == close_to(world.rank() == 0 ? 1.5 : 2));
    CHECK(other.first(0, true) == close_to(6));
  });
}

TEST_CASE("a norm, and a decision to skip, span the stages of a pipeline") {
  test::on_ranks(4, [](Group& world) {
    sl::Mesh const mesh{world, {{"pipeline", 2}, {"shard", 2}}};
    bool const is_first = mesh.coordinate("pipeline") == 0;
    CHECK(is_first == (world.rank() < 2));
    Group const stage = mesh.slice("pipeline");
    OwnMemory memory{stage};
    memory.add_replicated("w", {is_first ? 3.0F : 4.0F});
    auto const clip = [&](auto policy) {
      sl::Clipper clipper{memory.list, policy};
      clipper.use(mesh);
      return clipper(world.stream()).read().grad_norm;
    };
    CHECK(clip(sl::LogNorm<sl::L1>{}) == 7);
    CHECK(clip(sl::LogNorm<sl::Max>{}) == 4);
    CHECK(clip(sl::Clip<sl::L2>{1}) == 5);
    CHECK(memory.first(0, true) == close_to(is_first ? 0.6 : 0.8));

    sl::Sgd sgd{memory.list, {.lr = 1}};
    sgd.use(mesh);
    test::upload(world, static_cast<float*>(memory.list.parameters()[0].gradient),
                 std::vector{is_first ? 1 : std::numeric_limits<float>::infinity()});
    CHECK(sl::step(sgd, sl::NoClip{}, world.stream()).read().skipped);
    test::check_throws<sl::NumericError>([&] { clip(sl::LogNorm<sl::Max>{true}); }, {"inf"});
    test::check_throws<sl::UsageError>([&] { return mesh.along("tensor"); },
                                       {"'pipeline', 'shard'"});
    test::check_throws<sl::ShapeError>([&] { sl::Mesh{world, {{"a", 3}}}; },
                                       {"'a' of 3", "4 ranks"});
  });
}

TEST_CASE("the loss scaler unscales before the clip, backs off together, and grows") {
  test::on_ranks(4, [](Group& world) {
    OwnMemory memory{world};
    memory.add_sharded<sl::fp16>("w", {3072, 4096, 0, 0});
    auto const set_own = [&](float gradient) {
      auto* const data = static_cast<sl::fp16*>(memory.list.parameters()[0].gradient);
      if (world.rank() == 2) test::upload(world, data, std::vector{sl::fp16{gradient}});
    };
    sl::LossScaler scaler{world, {.initial_scale = 1024, .growth_interval = 2}};
    sl::Sgd sgd{memory.list, {.lr = 1}, sl::WarmupCosine{4, 8}};
    sgd.use(scaler);
    sgd.limit_overflows(3);
    auto const step = [&] { return sl::step(sgd, sl::NoClip{}, world.stream()).read(); };
    CHECK(step().grad_norm == 5);
    float const weight = memory.first(0);
    CHECK(weight == std::array{0.25F, 0.0F, 1.0F, 1.0F}[world.rank()]);

    set_own(std::numeric_limits<float>::infinity());
    sl::StepReport const overflow = step();
    CHECK((overflow.skipped && overflow.loss_scale == 1024 && overflow.updates == 1));
    CHECK(memory.first(0) == weight);
    CHECK(scaler.read(world.stream()) == 512);

    set_own(0);
    CHECK(step().lr == 0.5);
    CHECK(step().loss_scale == 512);
    CHECK(scaler.read(world.stream()) == 1024);

    set_own(std::numeric_limits<float>::quiet_NaN());
    CHECK(step().overflows_in_a_row == 1);
    CHECK(step().overflows_in_a_row == 2);
    test::check_throws<sl::NumericError>(step, {"3 steps in a row", "learning rate"});
    test::check_throws<sl::UsageError>([&] { sl::LossScaler{world, {.backoff_factor = 2}}; },
                                       {"backoff_factor 2"});
  });
}

TEST_CASE("by default the scale starts at 65536, and doubles after 2000 clean steps") {
  test::once_on_ranks(1, [](Group& world) {
    OwnMemory memory{world};
    memory.add_replicated("w", {3 * 65536, 4 * 65536});
    sl::LossScaler scaler{world};
    sl::Sgd sgd{memory.list};
    sgd.use(scaler);
    auto const step = [&] { return sl::step(sgd, sl::Clip<>{1}, world.stream()); };
    for (int clean = 0; clean < 1999; ++clean) step();
    CHECK(step().read().grad_norm == 5);
    CHECK(step().read().loss_scale == 2 * 65536);
  });
}

TEST_CASE("many tensors of many sizes are each measured and updated once") {
  test::once_on_ranks(1, [](Group& world) {
    OwnMemory memory{world};
    Index total = 0;
    for (Index tensor = 0; tensor < 150; ++tensor) {
      Index const size = tensor % 50 == 7 ? 9001 : tensor * 7 % 131;
      memory.add_replicated(std::to_string(tensor), std::vector<float>(size, 2));
      total += size;
    }
    sl::Sgd sgd{memory.list, {.lr = 1}};
    CHECK(sl::step(sgd, sl::NoClip{}, world.stream()).read().grad_norm ==
          std::sqrt(4.0 * static_cast<double>(total)));
    CHECK(sgd.state_bytes() == 0);
    for (auto const& master : memory.masters) {
      std::vector<float> expected(master.size(), -1);
      expected[0] = 1;
      CHECK(test::download(world, master) == expected);
    }
  });
}

TEST_CASE("SGD follows its definition, with momentum, decay and groups") {
  test::once_on_ranks(1, [](Group& world) {
    for (bool const nesterov : {false, true}) {
      OwnMemory memory{world};
      memory.add_replicated("weight", {0.5});
      memory.add_replicated("head.bias", {0.5});
      sl::Sgd sgd{memory.list,
                  {.lr = 0.1,
                   .momentum = 0.9,
                   .weight_decay = 0.2,
                   .nesterov = nesterov,
                   .groups = {{.select = sl::name_contains("bias"), .lr = 0.3}}}};
      double weights[] = {1, 1};
      double velocities[] = {0, 0};
      for (int step = 0; step < 4; ++step) {
        CHECK(sl::step(sgd, sl::NoClip{}, world.stream()).read().lr == 0.1);
        for (int i = 0; i < 2; ++i) {
          double const gradient = 0.5 + 0.2 * weights[i];
          velocities[i] = 0.9 * velocities[i] + gradient;
          weights[i] -=
              (i == 0 ? 0.1 : 0.3) * (nesterov ? gradient + 0.9 * velocities[i] : velocities[i]);
          CHECK(memory.first(i) == close_to(weights[i]));
        }
      }
      sl::Shard const& state = sgd.shards().back();
      CHECK(state.tensor->name == "head.bias.momentum_buffer");
      CHECK(test::download(world, static_cast<float*>(state.data), 1)[0] ==
            close_to(velocities[1]));
    }
  });
}

TEST_CASE("several optimizers share one norm, one clip and one skip") {
  test::on_ranks(2, [](Group& world) {
    OwnMemory one{world};
    one.add_replicated("dense", {3});
    one.add_replicated("table", {4});
    sl::Sgd dense{one.list, {.lr = 1, .only = sl::name_contains("dense")}};
    sl::AdamW table{one.list, {.lr = 0.25, .weight_decay = 0, .only = sl::name_contains("table")}};
    CHECK(sl::step(std::tie(dense, table), sl::Clip<sl::L2>{1}, world.stream()).read().grad_norm ==
          5);
    CHECK(one.first(0) == close_to(0.4));
    CHECK(one.first(1) == close_to(0.75));

    test::upload(world, static_cast<float*>(one.list.parameters()[1].gradient),
                 std::vector{std::numeric_limits<float>::quiet_NaN()});
    CHECK(sl::step(std::tie(dense, table), sl::NoClip{}, world.stream()).read().skipped);
    CHECK(one.first(0) == close_to(0.4));

    sl::Sgd all{one.list};
    test::check_throws<sl::UsageError>(
        [&] { sl::step(std::tie(dense, table, all), sl::NoClip{}, world.stream()); },
        {"'dense'", "`only`"});
  });
}

TEST_CASE("warm-up and cosine give the expected rates") {
  sl::WarmupCosine const schedule{.warmup_steps = 2, .total_steps = 6};
  Index step = 0;
  for (double const rate : {0.5, 1.0, 1.0, 0.853553, 0.5, 0.146447, 0.0, 0.0}) {
    CHECK(schedule(1, step++) == close_to(rate));
  }
  CHECK(sl::WarmupCosine{2, 2, 0.125}(1, 2) == 0.125);
}

TEST_CASE("bad optimizer settings are refused on every rank") {
  test::once_on_ranks(2, [](Group& world) {
    using test::check_throws;
    OwnMemory memory{world};
    memory.add_sharded("w", {3, 4});
    check_throws<sl::UsageError>([&] { sl::AdamW{memory.list, {.lr = -0.5 * world.rank()}}; },
                                 {"rank 1", "lr is -0.5"});
    check_throws<sl::UsageError>([&] { sl::AdamW{memory.list, {.beta2 = 1}}; },
                                 {"beta2 is 1", "below 1"});
    check_throws<sl::UsageError>([&] { sl::AdamW{memory.list, {}, sl::WarmupCosine{5, 2}}; },
                                 {"warmup_steps 5"});
    check_throws<sl::MismatchError>([&] { sl::AdamW{memory.list, {.lr = 1.0 + world.rank()}}; },
                                    {"lr 1", "lr 2"});
    sl::AdamW adamw{memory.list};
    check_throws<sl::UsageError>([&] { sl::step(adamw, sl::Clip<sl::L2>{0}, world.stream()); },
                                 {"max_norm is 0"});
    check_throws<sl::UsageError>([&] { sl::apply(adamw, sl::NoClip{}, world.stream()); },
                                 {"`measure` first"});
  });
}
