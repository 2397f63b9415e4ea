#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/sgd.hpp>

#include "parallel/expert_layer.hpp"

namespace {

/// Each expert scales a token's columns, and a dense bias is added to the mixture. The loss is the
/// dot product of that with a fixed gradient. Data rank r has the micro-batch of `ExpertLayer`'s
/// rank r, so the second has no data.
class ScalingExperts {
 public:
  ScalingExperts(test::Group const& world, int degree, test::ExpertLayer const& layer,
                 sl::ShardingOptions const& options = {.gives_sums = true})
      : layer_{layer},
        mesh_{world, {{"data", world.size() / degree}, {"expert", degree}}},
        fsdp_{mesh_, placed_model(), sl::wrap::None{}, options} {}

  [[nodiscard]] sl::Range held() const { return dispatcher_.experts(); }

  /// The scales of this rank's experts, and then the bias.
  std::vector<float> weights() {
    std::vector<float> values;
    fsdp_.forward(fsdp_.root(), line_.stream(), [&](auto const& weights) {
      values = test::download(line_, weights[scales_]);
      for (float const value : test::download(line_, weights[bias_])) values.push_back(value);
    });
    return values;
  }

  void pass(int micro_batch, std::optional<sl::Index> spoiled_expert = {}, bool counts = true) {
    using Layer = test::ExpertLayer;
    sl::Index const tokens = layer_.tokens(micro_batch);
    std::vector<int> ids;
    std::vector<float> shares;
    for (sl::Index i = 0; i < tokens * layer_.top_k; ++i) {
      ids.push_back(static_cast<int>(layer_.id(micro_batch, i)));
      shares.push_back(Layer::weight(micro_batch, i));
    }
    std::vector<float> x;
    std::vector<float> dy;
    std::vector<float> bias_gradient(layer_.width);
    for (sl::Index i = 0; i < tokens * layer_.width; ++i) {
      x.push_back(Layer::input(micro_batch, i));
      bias_gradient[i % layer_.width] += dy.emplace_back(Layer::gradient(micro_batch, i));
    }
    test::Stream const stream = line_.stream();
    auto const rows = line_.allocate<float>(capacity * layer_.width);
    auto const row_gradients = line_.allocate<float>(rows.size());
    fsdp_.forward(fsdp_.root(), stream, [&](auto const& /*weights*/) {
      dispatcher_.route(routing_, test::upload(line_, ids), stream);
      dispatcher_.dispatch(routing_, test::upload(line_, x), rows, stream);
    });
    fsdp_.begin_backward_pass({.weight = counts ? static_cast<float>(tokens) : 0}, stream);
    fsdp_.backward(fsdp_.root(), stream, [&](auto const& /*weights*/, auto const& gradients) {
      auto const unread = test::upload(line_, std::vector<float>(ids.size() * layer_.width));
      dispatcher_.combine_backward(routing_, test::upload(line_, dy), test::upload(line_, shares),
                                   unread, row_gradients, test::upload(line_, shares), stream);
      auto const inputs = test::download(line_, rows);
      auto const outputs = test::download(line_, row_gradients);
      for (sl::Index own = 0; own < held().size(); ++own) {
        std::vector<float> sums(layer_.width);
        sl::Range const run = routing_.rows(own);
        for (sl::Index i = run.begin * layer_.width; i < run.end * layer_.width; ++i)
          sums[i % layer_.width] += inputs[i] * outputs[i];
        if (held().begin + own == spoiled_expert) sums.back() = std::nanf("");
        test::upload(line_, gradients.expert(scales_, own).data(), sums);
      }
      test::upload(line_, gradients[bias_].data(), bias_gradient);
    });
  }

  /// Ranks past the last micro-batch serve the others, as if they had the empty one.
  auto step(std::optional<sl::Index> spoiled_expert = {}) {
    test::Group const& data = fsdp_.data_group();
    pass(2, {}, /*counts=*/false);  // a filler, whose tokens must train nothing
    for (int first = 0; first < micro_batches; first += data.size())
      pass(first + data.rank() < micro_batches ? first + data.rank() : 1, spoiled_expert);
    return sl::step(sgd_, sl::Clip<sl::L2>{1e9}, line_.stream()).read();
  }

  static constexpr int micro_batches = 4;

 private:
  static constexpr sl::Index capacity = 120;

  sl::Model<> const& placed_model() {
    model_.place(scales_, sl::Split{"expert", 0});
    return model_;
  }

  test::ExpertLayer layer_;
  sl::Model<> model_;
  sl::TensorId scales_ =
      model_.add("scales", {layer_.experts, layer_.width}, sl::init::Normal{0, 1});
  sl::TensorId bias_ = model_.add("bias", {layer_.width}, sl::init::Normal{0, 1});
  sl::Mesh<test::Place> mesh_;
  test::Group line_ = mesh_.along("expert");
  sl::ExpertDispatcher<test::Place> dispatcher_{
      line_, {layer_.experts, layer_.top_k, layer_.width, layer_.base_tokens + 2, capacity}};
  sl::ExpertRouting<test::Place> routing_ = dispatcher_.make_routing();
  sl::FullySharded<sl::FullPrecision, test::Place> fsdp_;
  sl::Sgd<test::Place> sgd_{fsdp_, {.lr = 1}};
};

/// The mean gradient over all tokens of the step: every expert's, and then the bias's.
std::vector<double> mean_expert_gradient(test::ExpertLayer const& layer) {
  using Layer = test::ExpertLayer;
  std::vector<double> sums((layer.experts + 1) * layer.width);
  double tokens = 0;
  for (int batch = 0; batch < ScalingExperts::micro_batches; ++batch) {
    tokens += static_cast<double>(layer.tokens(batch));
    for (sl::Index i = 0; i < layer.tokens(batch) * layer.width; ++i) {
      double const dy = Layer::gradient(batch, i);
      sums[layer.experts * layer.width + i % layer.width] += dy;
      sl::Index const first = i / layer.width * layer.top_k;
      for (sl::Index choice = first; choice < first + layer.top_k; ++choice) {
        sums[layer.id(batch, choice) * layer.width + i % layer.width] +=
            dy * Layer::weight(batch, choice) * Layer::input(batch, i);
      }
    }
  }
  for (double& sum : sums) sum /= tokens;
  return sums;
}

void check_expert_step(test::Group const& world, int degree, test::ExpertLayer const& layer) {
  test::Group const alone = world.split(world.rank()).value_or(world);
  std::vector<float> const first = ScalingExperts{alone, 1, layer}.weights();
  CHECK(first[0] != first[layer.width]);

  ScalingExperts experts{world, degree, layer};
  std::vector<float> const before = experts.weights();
  CHECK(experts.step(4).skipped);
  CHECK(experts.weights() == before);

  auto const report = experts.step();
  std::vector<float> const after = experts.weights();
  std::vector<double> const gradient = mean_expert_gradient(layer);
  double squares = 0;
  for (double const value : gradient) squares += value * value;
  CHECK(report.grad_norm == doctest::Approx(std::sqrt(squares)).epsilon(1e-6));
  sl::Range const held = experts.held();
  for (sl::Index i = 0; i < std::ssize(after); ++i) {
    bool const is_bias = i >= held.size() * layer.width;
    sl::Index const whole = i + (is_bias ? layer.experts - held.size() : held.begin) * layer.width;
    CHECK(before[i] == first[whole]);
    CHECK(std::abs(before[i] - after[i] - gradient[whole]) < 1e-6);
  }
}

}  // namespace

TEST_CASE("experts start, skip and step as on one rank, at every degree") {
  for (auto const& [ranks, degree] : {std::pair{4, 1}, {4, 2}, {4, 4}, {3, 3}}) {
    CAPTURE(degree);
    test::once_on_ranks(ranks, [places = degree](test::Group& world) {
      check_expert_step(world, places, {});
      check_expert_step(world, places, {.only_expert = 3});
    });
  }
}

TEST_CASE("ranks that share a micro-batch may not both send its tokens to the experts") {
  test::once_on_ranks(2, [](test::Group& world) {
    sl::ShardingOptions options{.gives_sums = true};
    options.data_axes = {"data"};
    ScalingExperts experts{world, 2, {}, options};
    test::check_throws<sl::UsageError>([&] { experts.pass(0); }, {"ranks 0 and 1", "data_axes"});
  });
  test::once_on_ranks(2, [](test::Group& world) {
    ScalingExperts experts{world, 2, {}};
    CHECK_NOTHROW(experts.pass(0));
  });
}
