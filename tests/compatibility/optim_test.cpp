#include "common.hpp"

namespace pin {
namespace {

static_assert(are_first(sl::Norm::l1, sl::Norm::l2, sl::Norm::max));
static_assert(sl::to_string(sl::Norm::max) == "max");

/// A matrix of 2 by 2 and a bias of 5, which are all ones.
struct NineOnes {
  explicit NineOnes(World const& world) : fsdp{world, model(), sl::wrap::None{}} {}

  static Model model() {
    Model model;
    model.add("matrix", {2, 2}, sl::init::Ones{});
    model.add("bias", {5}, sl::init::Ones{});
    return model;
  }
  float first(char const* name) { return whole(fsdp.group(), fsdp, name)[0]; }

  sl::FullySharded<> fsdp;
};

/// A clip policy of the user's.
struct Halve {
  static sl::Norm norm() { return sl::Norm::l1; }
  static double factor(double /*measured*/) { return 0.5; }
};

TEST_CASE("clip policies, schedules and selectors") {
  static_assert(sl::ClipPolicy<Halve> && sl::ClipPolicy<sl::ClipOptions> && !sl::ClipPolicy<int>);
  static_assert(are_first(sl::L1::kind, sl::L2::kind, sl::Max::kind));
  static_assert(std::is_same_v<sl::NoClip, sl::LogNorm<>> &&
                std::is_same_v<sl::Clip<>, sl::Clip<sl::L2>>);
  sl::ClipOptions const options{.max_norm = 1, .kind = sl::Norm::max, .error_if_nonfinite = true};
  sl::Clip<sl::L1> const clip{.max_norm = 2, .error_if_nonfinite = true};
  sl::LogNorm<sl::Max> const log{.error_if_nonfinite = true};
  options.validate();
  clip.validate();
  CHECK(options.norm() == log.norm());
  CHECK(clip.norm() == sl::Norm::l1);
  CHECK(options.factor(4) == about(0.25));
  CHECK(clip.factor(4) == about(0.5));
  CHECK(log.factor(4) == 1);

  static_assert(sl::RateSchedule<sl::WarmupCosine> && !sl::RateSchedule<int>);
  sl::WarmupCosine const cosine{.warmup_steps = 2, .total_steps = 6, .min_lr = 1};
  cosine.validate();
  CHECK(cosine(3, 0) == about(1.5));
  CHECK(cosine(3, 4) == about(2));
  CHECK(sl::ConstantRate{}(3, 4) == 3);

  sl::TensorInfo const tensor{.name = "bias", .shape = {5}, .aliases = {"offset"}};
  sl::Selector const is_vector = sl::fewer_dimensions_than(2);
  CHECK(is_vector(tensor));
  CHECK(sl::name_contains("off")(tensor));
}

TEST_CASE("AdamW, and the parts of a step") {
  on_ranks(2, [](World& world) {
    NineOnes net{world};
    auto const stream = world.stream();
    sl::ParameterGroup const biases{
        .select = sl::name_contains("bias"), .lr = 0.4, .weight_decay = 0.0};
    sl::AdamWOptions const options{.lr = 0.2,
                                   .beta1 = 0.5,
                                   .beta2 = 0.75,
                                   .eps = 1e-9,
                                   .weight_decay = 0.5,
                                   .groups = {biases},
                                   .only = {},
                                   .state_dtype = sl::DType::float32};
    sl::AdamW adamw{net.fsdp, options, sl::WarmupCosine{2, 4}};
    static_assert(std::is_same_v<decltype(adamw), sl::AdamW<sl::Cpu, sl::WarmupCosine>>);
    sl::Optimizer<sl::Cpu>& optimizer = adamw;
    static_assert(sl::ShardSource<sl::Optimizer<>> &&
                  std::is_same_v<sl::Optimizer<>::Place, sl::Cpu>);
    CHECK(optimizer.has_schedule());
    CHECK(optimizer.group() == world);
    CHECK(optimizer.state_bytes() > 0);
    CHECK(optimizer.view().kind == sl::ViewKind::sharded);
    optimizer.limit_overflows(3);

    give_gradient(net.fsdp, 2);
    CHECK(optimizer.has_pending_gradients());
    CHECK(sl::measure(optimizer, sl::Norm::l1, stream).read().grad_norm == 18);
    CHECK(sl::discard(optimizer, stream).read().skipped);

    give_gradient(net.fsdp, 2);
    CHECK(sl::measure(optimizer, stream).read().grad_norm == 6);
    sl::PendingReport<sl::Cpu> const pending = sl::apply(optimizer, sl::Clip<>{3}, stream);
    world.synchronize(pending.stream());
    CHECK(pending.data()->updates == 1);
    sl::StepReport const report = optimizer.last_report(stream).read();
    CHECK(report.lr == about(0.1));
    CHECK(report.loss == 0);
    CHECK(report.total_weight == 2);
    CHECK(report.loss_scale == 1);
    CHECK(report.clip_factor == about(0.5));
    CHECK(report.overflows_in_a_row == 0);

    // A first update moves by its rate, here half the base.
    CHECK(net.first("matrix") == about(0.95 - 0.1));
    CHECK(net.first("bias") == about(1 - 0.2));
    CHECK(whole(world, adamw, "bias.exp_avg")[4] == about(0.5));
    optimizer.begin_access(stream);
    CHECK(lists(optimizer.shards(), "adamw.updates"));
    optimizer.end_write(stream);
  });
}

void multiply(sl::MatrixProduct const& p, sl::Cpu::StreamRef /*stream*/) {
  for (sl::Index i = 0; i < p.rows * p.columns; ++i) {
    sl::Index const row = i / p.columns;
    sl::Index const column = i % p.columns;
    p.c[i] = 0;
    for (sl::Index k = 0; k < p.depth; ++k) {
      p.c[i] += p.a[p.a_is_transposed ? k * p.rows + row : row * p.depth + k] *
                p.b[p.b_is_transposed ? column * p.depth + k : k * p.columns + column];
    }
  }
}

TEST_CASE("Muon and SGD together, under a loss scaler") {
  on_ranks(2, [](World& world) {
    NineOnes net{world};
    sl::Muon muon{net.fsdp, sl::Multiplier<sl::Cpu>{multiply},
                  sl::MuonOptions{.lr = 1,
                                  .momentum = 0.5,
                                  .weight_decay = 0,
                                  .nesterov = false,
                                  .iterations = 1,
                                  .matches_adamw = false,
                                  .groups = {},
                                  .only = sl::name_contains("matrix"),
                                  .state_dtype = sl::DType::float32}};
    sl::Sgd sgd{net.fsdp, sl::SgdOptions{.lr = 0.05,
                                         .momentum = 0.5,
                                         .weight_decay = 1,
                                         .nesterov = true,
                                         .groups = {},
                                         .only = sl::fewer_dimensions_than(2),
                                         .state_dtype = sl::DType::float32}};
    sgd.set_rates([](double base) { return 2 * base; }, world.stream());
    sl::LossScaler<sl::Cpu> scaler{
        world,
        sl::LossScalerOptions{
            .initial_scale = 8, .growth_factor = 4, .backoff_factor = 0.25, .growth_interval = 1}};
    muon.use(scaler);
    muon.use(sl::Mesh<>{world, {{"pipeline", 1}, {"shard", 2}}});
    CHECK(muon.stages().has_value());

    give_gradient(net.fsdp, 2 * *scaler.scale(world.stream()));
    CHECK(sl::step(std::tie(muon, sgd), Halve{}, world.stream()).read().grad_norm == 18);
    muon.drop_scaler();
    CHECK(scaler.read(world.stream()) == 32);
    // The one singular value goes from 1 to the sum of the iteration's coefficients.
    CHECK(net.first("matrix") == about(1 - (3.4445 - 4.7750 + 2.0315) / 2));
    CHECK(net.first("bias") == about(1 - 0.1 * (2 + 0.5 * 2)));
    CHECK(lists(muon.shards(), "matrix.momentum_buffer"));
    CHECK(lists(muon.shards(), "muon.updates"));
  });
}

TEST_CASE("averages and snapshots") {
  on_ranks(2, [](World& world) {
    NineOnes net{world};
    auto const stream = world.stream();
    std::unique_ptr<sl::Optimizer<>> const sgd =
        sl::dense_optimizer<sl::Sgd>(net.fsdp, sl::SgdOptions{.lr = 1});
    sl::Ema ema{
        net.fsdp,
        sl::EmaOptions{.decay = 0.5, .unbiased = false, .every = 1, .offload_to_host = false}};
    sl::BestState best{net.fsdp,
                       sl::BestStateOptions{.dtype = sl::DType::float32, .higher_is_better = true}};
    CHECK(best.offer(7, stream));

    give_gradient(net.fsdp, 4);
    ema.update(sl::step(std::vector{sgd.get()}, sl::ClipOptions{}));
    CHECK(ema.swapped_in(stream, [&] { return net.first("bias"); }) == -1);
    ema.update(stream);
    CHECK(whole(world, ema, "bias.ema")[0] == -2);
    ema.reset(stream);
    CHECK(whole(world, ema, "bias.ema")[0] == -3);

    CHECK(!best.offer(6));
    CHECK(best.metric(stream) == 7);
    best.restore(stream);
    CHECK(net.first("bias") == 1);
  });
}

/// A parameter source of the user's: one element on each rank.
struct OwnSource {
  using Place = sl::Cpu;

  explicit OwnSource(World const& on) : world{on} {
    sl::Shard const shard{.tensor = &info,
                          .box = sl::Box::whole({2}),
                          .part = {on.rank(), on.rank() + 1},
                          .data = &value,
                          .dtype = sl::DType::float32,
                          .memory = sl::Memory::host,
                          .primary = true,
                          .is_constant = false};
    parameter = {.master = shard,
                 .gradient = &gradient,
                 .gradient_dtype = sl::DType::float32,
                 .compute = nullptr,
                 .compute_dtype = sl::DType::float32,
                 .is_used = nullptr,
                 .codes = sl::BlockCodes{
                     .codec = sl::BlockCodec::none, .codes = nullptr, .scales = nullptr}};
  }

  [[nodiscard]] std::span<sl::Shard const> shards() const { return {&parameter.master, 1}; }
  [[nodiscard]] std::span<sl::Parameter const> parameters() const { return {&parameter, 1}; }
  [[nodiscard]] sl::Totals const* totals() const { return &sums; }
  [[nodiscard]] World const& group() const { return world; }
  void begin_access(Place::StreamRef /*stream*/) {}
  void end_write(Place::StreamRef /*stream*/) {}
  void end_update(Place::StreamRef /*stream*/) {}
  void clear_gradients(Place::StreamRef /*stream*/) { gradient = 0; }

  World world;
  sl::TensorInfo info{"own", {2}};
  sl::Totals sums{.weight = 1, .loss = 0};
  sl::Parameter parameter;
  float value = 1;
  float gradient = 4;
};

TEST_CASE("parameters in the user's memory") {
  on_ranks(2, [](World& world) {
    float value = 1;
    float gradient = 2;
    sl::ParameterList<sl::Cpu> list{world};
    static_assert(sl::ParameterSource<OwnSource> &&
                  std::is_same_v<sl::ParameterList<>::Place, sl::Cpu>);
    list.add(
        "listed", {1}, &value, &gradient,
        sl::ParameterList<>::Holding{
            .box = sl::Box::whole({1}), .part = sl::Range{0, 1}, .primary = world.rank() == 0});
    list.begin_access(world.stream());
    CHECK(list.shards()[0].data == &value);
    CHECK(list.parameters()[0].gradient == &gradient);
    CHECK(list.totals()->weight == 1);
    CHECK(list.group() == world);
    list.end_write(world.stream());
    list.end_update(world.stream());
    list.clear_gradients(world.stream());

    OwnSource own{world};
    CHECK(sl::Clipper{list, sl::Clip<>{9}}().read().grad_norm == 2);
    sl::Clipper clipper{std::tie(list, own), sl::Clip<>{3}};
    CHECK(clipper(world.stream()).read().grad_norm == 6);
    CHECK(clipper.last_report().read().clip_factor == about(0.5));
    CHECK(gradient == about(1));
    sl::Sgd sgd{own, {.lr = 1}};
    sl::step(sgd, sl::NoClip{});
    CHECK(own.value == about(-1));
  });
}

TEST_CASE("the optimizers' defaults") {
  sl::AdamWOptions const adamw;
  sl::SgdOptions const sgd;
  sl::MuonOptions const muon;
  sl::LossScalerOptions const scaler;
  using Numbers = std::vector<double>;
  CHECK(Numbers{adamw.lr, adamw.beta1, adamw.beta2, adamw.eps, adamw.weight_decay} ==
        Numbers{1e-3, 0.9, 0.999, 1e-8, 1e-2});
  CHECK(Numbers{sgd.lr, sgd.momentum, sgd.weight_decay} == Numbers{1e-3, 0, 0});
  CHECK(Numbers{muon.lr, muon.momentum, muon.weight_decay} == Numbers{1e-3, 0.95, 0.1});
  CHECK(Floats{scaler.initial_scale, scaler.growth_factor, scaler.backoff_factor} ==
        Floats{65536, 2, 0.5});
  CHECK(sl::EmaOptions{}.decay == 0.999);
  CHECK(sl::SparseOptions{}.lr == 0.01);
}

}  // namespace
}  // namespace pin
