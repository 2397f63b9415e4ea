// Whose gradients a step takes, and when.

#include <shardlib/optim/clip.hpp>
#include <shardlib/optim/ema.hpp>
#include <shardlib/tensor/parameter_list.hpp>

#include "support/ones.hpp"

namespace test {
namespace {

/// Weights of 1, with no optimizer yet.
struct Bare {
  explicit Bare(Group const& group, sl::ShardingOptions const& options = {})
      : world{group},
        stream{group.stream()},
        fsdp{group, Ones<>::model(), sl::wrap::ByName{{"a", "b", "c"}}, options} {}

  void give(float gradient, std::initializer_list<std::size_t> units) {
    for (std::size_t const unit : units) {
      fsdp.backward({unit}, stream, [&](auto /*weights*/, auto gradients) {
        upload(world, gradients[{unit}].data(), std::vector(130, sl::bf16{gradient}));
      });
    }
  }

  sl::SgdOptions only(char const* name) {
    return {.lr = 0.25, .only = [=](sl::TensorInfo const& tensor) { return tensor.name == name; }};
  }

  template <class Optimizers>
  sl::StepReport step(Optimizers&& optimizers) {
    return sl::step(optimizers, sl::NoClip{}, stream).read();
  }

  float weight(std::size_t unit) {
    float seen = 0;
    fsdp.forward({unit}, stream,
                 [&](auto weights) { seen = download(world, weights[{unit}]).front(); });
    return seen;
  }

  void write_masters(float value) {
    for (sl::Shard const& shard : fsdp.shards())
      upload(world, static_cast<float*>(shard.data), std::vector(shard.part.size(), value));
  }

  Group world;
  Stream stream;
  sl::FullySharded<Bf16, Place> fsdp;
};

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

TEST_CASE("optimizers of one model may step one after the other") {
  once_on_ranks(2, [](Group& world) {
    Bare model{world};
    sl::Sgd first{model.fsdp, model.only("a")};
    sl::Sgd second{model.fsdp, model.only("b")};
    model.give(1, {2, 1});
    model.step(first);
    check_throws<sl::UsageError>([&] { model.step(first); }, {"already", "'b'"});
    check_throws<sl::UsageError>([&] { model.give(1, {1}); }, {"'b'", "`discard`"});
    model.step(second);
    CHECK((model.weight(1) == 0.75 && model.weight(2) == 0.75));

    model.give(1, {2, 1});
    sl::discard(first, model.stream);
    check_throws<sl::UsageError>([&] { model.step(second); }, {"cleared this one's gradients"});
    model.give(1, {1});  // the second has nothing to wait for
    auto const early = sl::step(first, sl::NoClip{}, model.stream);
    model.give(1, {1});
    CHECK(model.step(first).total_weight == 2);
    check_throws<sl::UsageError>([&] { static_cast<void>(early.read()); }, {"a later step"});
  });
}

TEST_CASE("an outside optimizer's clipper is told when a step has cleared its gradients") {
  once_on_ranks(2, [](Group& world) {
    Bare model{world};
    sl::Sgd inside{model.fsdp, model.only("a")};
    sl::Clipper clipper{model.fsdp, sl::NoClip{}};
    model.give(1, {2, 1});
    model.step(inside);
    check_throws<sl::UsageError>([&] { clipper(model.stream); }, {"'b'", "before that step"});

    model.give(1, {2, 1});
    CHECK(!clipper(model.stream).read().skipped);
    model.step(inside);
    CHECK(clipper(model.stream).read().skipped);  // it has had those gradients

    model.give(1, {1});
    model.step(inside);
    CHECK(clipper(model.stream).read().skipped);  // the step has used them all
  });
}

TEST_CASE("a loss scaler counts for the whole step, and adapts after its last user") {
  once_on_ranks(2, [](Group& world) {
    Bare one{world};
    Bare other{world};
    sl::Sgd first{one.fsdp, one.only("a")};
    sl::Sgd second{one.fsdp, one.only("b")};
    sl::Sgd third{other.fsdp, {.lr = 0.25}};
    sl::LossScaler scaler{world, {.initial_scale = 64}};
    one.give(download(world, scaler.scale(world.stream()), 1)[0], {2, 1});
    check_throws<sl::UsageError>([&] { one.step(std::tie(first, second)); }, {"use(scaler)"});
    second.use(scaler);
    one.step(std::tie(first, second));
    CHECK((one.weight(1) == 0.75 && one.weight(2) == 0.75));

    third.use(scaler);
    one.give(not_a_number, {1});
    other.give(64, {1});
    CHECK(one.step(first).skipped);
    CHECK(other.step(third).loss_scale == 64);
    CHECK((other.weight(1) == 0.75 && scaler.read(world.stream()) == 32));

    sl::LossScaler rival{world};
    first.use(rival);
    check_throws<sl::UsageError>([&] { one.step(first); }, {"two loss scalers"});
  });
}

TEST_CASE("the scale stays while any gradients that it has multiplied wait") {
  once_on_ranks(2, [](Group& world) {
    Bare slow{world};
    Bare fast{world};
    sl::Sgd of_slow{slow.fsdp, {.lr = 0.25}};
    sl::Sgd of_fast{fast.fsdp, {.lr = 0.25}};
    sl::Clipper logger{slow.fsdp, sl::NoClip{}};
    sl::LossScaler scaler{world, {.initial_scale = 64, .growth_interval = 1}};
    of_slow.use(scaler);
    of_fast.use(scaler);
    for (int batch = 0; batch < 3; ++batch) {
      slow.give(scaler.read(world.stream()), {1});
      logger(world.stream());
      fast.give(batch == 0 ? not_a_number : 64, {1});
      fast.step(of_fast);
    }
    slow.step(of_slow);
    CHECK((slow.weight(1) == 0.75 && scaler.read(world.stream()) == 32));
  });
}

TEST_CASE("a model that trains beside a scaled one says whether it is scaled too") {
  once_on_ranks(2, [](Group& world) {
    Bare one{world};
    Bare other{world};
    sl::Sgd scaled{one.fsdp, {.lr = 0.25}};
    sl::Sgd plain{other.fsdp, {.lr = 0.25}};
    sl::LossScaler scaler{world, {.initial_scale = 64}};
    scaled.use(scaler);
    auto const scale = [&] { return download(world, scaler.scale(world.stream()), 1)[0]; };
    one.give(scale(), {1});
    other.give(1, {1});
    one.step(scaled);
    check_throws<sl::UsageError>([&] { other.step(plain); }, {"use(scaler)", "drop_scaler()"});
    plain.drop_scaler();
    other.step(plain);
    CHECK((one.weight(1) == 0.75 && other.weight(1) == 0.75));

    scaled.drop_scaler();
    one.give(scale(), {1});
    check_throws<sl::UsageError>([&] { one.step(scaled); }, {"use(scaler)"});
  });
}

TEST_CASE("two models of one step weigh their micro-batches alike, or nothing is applied") {
  once_on_ranks(2, [](Group& world) {
    Bare one{world};
    Bare other{world};
    sl::Sgd first{one.fsdp, {.lr = 0.25}};
    sl::Sgd second{other.fsdp, {.lr = 0.25}};
    auto const run = [&](float last_weight) {
      for (float const weight : {3.0F, last_weight}) {
        one.fsdp.begin_backward_pass({weight}, one.stream);
        one.give(1, {1});
        other.give(1, {1});
      }
      one.step(std::tie(first, second));
    };
    check_throws<sl::UsageError>([&] { run(1); }, {"begin_backward_pass on each model"});
    run(3);
    CHECK((one.weight(1) == 0.75 && other.weight(1) == 0.75));
  });
}

TEST_CASE("a step with no backward pass puts the averaged buffers back too") {
  sl::Model tensors = Ones<>::model();
  sl::TensorId const mean =
      tensors.add_buffer("mean", {1}, sl::init::Full{0.5}, {.averaged = true});
  once_on_ranks(2, [&](Group& world) {
    Ones ones{world, {}, tensors};
    float* const buffer = ones.fsdp.buffer<float>(mean).data();
    for (int way = 0; way < 3; ++way) {
      ones.weight();
      upload(world, buffer, std::vector{world.rank() == 1 ? not_a_number : 2.0F});
      if (way == 2) ones.fsdp.idle(sl::Pass::backward, ones.stream);
      way == 0 ? void(sl::discard(ones.sgd, ones.stream)) : void(ones.step());
      CHECK(download(world, buffer, 1)[0] == 0.5);
    }
  });
}

TEST_CASE("passes whose bounds are in doubt, or that threw midway, are refused") {
  once_on_ranks(2, [](Group& world) {
    Bare model{world};
    sl::Sgd sgd{model.fsdp, {.lr = 0.25}};
    model.give(2, {0, 1, 0});
    check_throws<sl::UsageError>([&] { model.step(sgd); }, {"'a'", "begin_backward_pass"});
    sl::discard(sgd, model.stream);
    model.give(2, {0, 1});
    model.weight(0);
    model.give(2, {0});
    check_throws<sl::UsageError>([&] { model.step(sgd); }, {"'a'", "begin_backward_pass"});
    sl::discard(sgd, model.stream);

    model.give(2, {2});
    CHECK_THROWS_AS(
        model.fsdp.backward({1}, model.stream,
                            [](auto... /*views*/) { throw std::domain_error{"engine"}; }),
        std::domain_error);
    check_throws<sl::UsageError>([&] { model.step(sgd); }, {"'a' threw", "`discard`"});
    model.give(2, {1});
    CHECK(model.step(sgd).total_weight == 2);
    CHECK((model.weight(1) == 0.5 && model.weight(2) == 0.5));
  });
}

TEST_CASE("a mesh's axes are spanned or refused, and so are sources on other ranks") {
  once_on_ranks(2, [](Group& world) {
    sl::Mesh const mesh{world, {{"pp", 2}}};
    auto const values = upload(world, std::vector{1.0F, world.rank() == 0 ? 5.0F : 12.0F});
    sl::ParameterList<Place> own{mesh.slice("pp")};
    own.add("w", {1}, values.data(), values.data() + 1);
    sl::Sgd sgd{own};
    check_throws<sl::UsageError>([&] { sgd.use(mesh); }, {"'pp'", "its own norm"});
    sgd.use(mesh, "pp");
    CHECK(sl::step(sgd, sl::NoClip{}, world.stream()).read().grad_norm == 13);
    check_throws<sl::UsageError>([&] { own.add("late", {1}, values.data(), values.data()); },
                                 {"'late'", "Add every tensor first"});

    Bare dense{world};
    sl::Sgd shared{dense.fsdp};
    check_throws<sl::UsageError>([&] { dense.step(std::tie(shared, sgd)); }, {"different ranks"});
    check_throws<sl::UsageError>([&] { sl::Clipper{std::tie(dense.fsdp, own), sl::NoClip{}}; },
                                 {"different ranks"});

    sl::ParameterList<Place> twice{world};
    twice.add("w", {1}, values.data(), values.data() + 1);
    check_throws<sl::UsageError>([&] { sl::Sgd{twice}; }, {"2 primary elements of 'w'"});
  });
}

TEST_CASE("a pass gives nothing to what is frozen during it, and a floor never raises a rate") {
  once_on_ranks(2, [](Group& world) {
    Bare model{world};
    sl::Sgd sgd{model.fsdp,
                {.lr = 0.25, .weight_decay = 0.5, .groups = {{sl::name_contains("b"), 0.0}}},
                sl::WarmupCosine{0, 1, 0.01}};
    for (int step = 0; step < 2; ++step) {
      model.fsdp.set_frozen(sl::name_contains("a"));
      model.give(1, {2, 1});
      model.fsdp.set_frozen({});
      model.step(sgd);
    }
    CHECK((model.weight(1) == 1 && model.weight(2) == 1));
  });
}

TEST_CASE("an outside optimizer that omits a call is refused at the next pass") {
  once_on_ranks(2, [](Group& world) {
    Bare model{world};
    sl::Clipper clip{model.fsdp, sl::Clip<>{1}};
    model.give(1, {1});
    clip(model.stream);
    model.write_masters(3);
    check_throws<sl::UsageError>([&] { model.weight(1); }, {"`end_write`"});
    model.fsdp.end_write(model.stream);
    CHECK(model.weight(1) == 3);
    check_throws<sl::UsageError>([&] { model.give(1, {1}); }, {"`clear_gradients`"});
    model.fsdp.clear_gradients(model.stream);
    model.give(1, {1});
    CHECK(clip(model.stream).read().total_weight == 2);

    if constexpr (Place::memory == sl::Memory::host) {
      model.fsdp.clear_gradients(model.stream);
      model.give(1, {1});
      model.write_masters(4);
      model.fsdp.clear_gradients(model.stream);
      check_throws<sl::UsageError>([&] { model.weight(1); }, {"`end_write`"});
    }
  });
}

/// A running mean and a mask.
struct WithBuffers : Ones<> {
  static sl::Model<> tensors() {
    sl::Model made = model();
    made.add_buffer("mean", {3}, sl::init::Full{0.1}, {.averaged = true});
    made.add_buffer("mask", {1}, sl::init::Full{-std::numeric_limits<double>::infinity()});
    made.add_buffer("third", {1}, sl::init::Full{1.0 / 3});
    return made;
  }

  explicit WithBuffers(Group const& group) : Ones{group, {}, tensors()} {}

  void set_mean(std::vector<float> const& values) {
    upload(world, fsdp.buffer<float>({4}).data(), values);
  }
  std::vector<float> mean() { return download(world, fsdp.buffer<float>({4})); }
};

TEST_CASE("a skipped step puts averaged buffers back, and what never changes keeps its bits") {
  once_on_ranks(3, [](Group& world) {
    constexpr float infinity = std::numeric_limits<float>::infinity();
    WithBuffers model{world};
    sl::Ema ema{model.fsdp, {.decay = 0.9}};
    model.set_mean({0.1F, 7, 0.1F});  // before any pass, so it is where the step starts
    model.weight();
    model.set_mean({0.1F, 2, world.rank() == 1 ? infinity : 2});
    model.give(world.rank() == 1 ? infinity : 1);
    CHECK(model.step().skipped);
    CHECK(model.mean() == std::vector{0.1F, 7.0F, 0.1F});

    for (int step = 0; step < 3; ++step) {
      model.set_mean({0.1F, static_cast<float>(world.rank()), 2});
      model.give(1);
      ema.update(sl::step(model.sgd, sl::NoClip{}, model.stream));
    }
    CHECK(model.mean() == std::vector{0.1F, 1.0F, 2.0F});
    CHECK(first_of<float>(ema, "mask.ema") == -infinity);
    CHECK(first_of<float>(ema, "third.ema") == 1.0F / 3);
    ema.swapped_in(model.stream,
                   [&] { check_throws<sl::UsageError>([&] { model.step(); }, {"`swapped_in`"}); });
  });
}

}  // namespace
}  // namespace test
