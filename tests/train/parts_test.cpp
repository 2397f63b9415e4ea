#include <shardlib/checkpoint/export.hpp>
#include <shardlib/optim/sgd.hpp>
#include <shardlib/train/trainer.hpp>

#include <deque>

#include "support/two_tensors.hpp"

namespace {

using test::Group;
using test::Index;

/// Never lets a step be longer than the shortest so far.
struct NeverLonger {
  void operator()(sl::Gradients<test::Place>& gradients) {
    std::optional<double> const norm = gradients.norm();
    if (!norm) return;
    shortest = std::min(shortest, *norm) * 0.5;
    gradients.scale(shortest / *norm);
  }
  sl::State state() { return sl::value("shortest", shortest); }

  double shortest = 1e9;
};

/// A model in parts, and one sample a step, so that all ranks but the first idle.
struct InParts {
  InParts(Group const& group, int count) : world{group} {
    for (int i = 0; i < count; ++i) {
      list.push_back(
          &parts.emplace_back(world, std::to_string(i), sl::ShardingOptions{.copying_gather = true})
               .fsdp);
    }
  }

  sl::Passes passes() {
    auto const forward = [this](sl::Batch const& /*batch*/) {
      for (test::TwoTensors& part : parts)
        part.fsdp.forward({}, world.stream(), [](auto /*weights*/) {});
      return sl::MicroBatch{3};
    };
    auto const backward = [this](sl::Batch const& batch) {
      for (auto part = parts.rbegin(); part != parts.rend(); ++part)
        part->write_gradients(batch.step);
    };
    return {forward, backward};
  }

  Group world;
  std::deque<test::TwoTensors> parts;
  std::vector<sl::ShardedModelBase<test::Place>*> list;
  sl::Sampler sampler{100};
  sl::TrainerOptions options{
      .global_batch = 1, .lr = 0.01, .weight_decay = 0.5, .use_warmup_cosine = false};
};

}  // namespace

TEST_CASE("a trainer makes a user's rule for each part, and resumes a user's clipper") {
  test::ScratchFolder const folder;
  std::vector<int> const counts = test::rank_counts();
  for (Index const end : {2, 4}) {
    test::once_on_ranks(end == 2 ? counts.back() : counts[counts.size() / 2], [&](Group& world) {
      InParts model{world, 3};
      std::vector<test::PlainLion> plain;
      for (test::TwoTensors& part : model.parts) plain.push_back({test::widened(part.weights())});
      model.options.ema = sl::EmaOptions{};
      sl::Trainer trainer{model.list, Lion{}, model.sampler, model.passes(), model.options};
      trainer.clip_with(NeverLonger{});
      if (end == 4) trainer.load(folder.path() / "run");
      trainer.train(1, 1, end);
      if (end == 2) trainer.save(folder.path() / "run");

      double shortest = 1e9;
      double factor = 0;
      for (Index step = 0; step < end; ++step) {
        double squares = 0;
        for (test::PlainLion const& part : plain) {
          for (double const gradient : test::plain_gradients(part.weights, step))
            squares += gradient * gradient;
        }
        shortest = std::min(shortest, std::sqrt(squares)) * 0.5;
        factor = shortest / std::sqrt(squares);
        for (test::PlainLion& part : plain) {
          std::vector<double> gradients = test::plain_gradients(part.weights, step);
          for (double& gradient : gradients) gradient *= factor;
          part.update(gradients, 0.01, 0.5);
        }
      }
      CHECK(trainer.report().clip_factor == doctest::Approx(factor));
      for (std::size_t i = 0; i < plain.size(); ++i)
        CHECK(test::largest_difference(model.parts[i].weights(), plain[i].weights) < 1e-6);
      std::vector<float> const last = model.parts.back().weights();
      trainer.with_averaged_weights(
          [&] { CHECK_FALSE(test::same_bits(model.parts.back().weights(), last)); });
    });
  }
}

TEST_CASE("a trainer gives its options to a function that makes optimizers") {
  test::once_on_ranks(1, [](Group& world) {
    InParts model{world, 1};
    std::vector<double> expected = test::widened(model.parts[0].weights());
    auto const make = [](sl::ParameterRef<test::Place> const& part, sl::DenseOptions options) {
      options.lr *= 2;
      return std::make_unique<sl::DenseOptimizer<test::Place>>(part, sl::rules::Sgd{}, options);
    };
    sl::Trainer trainer{model.parts[0].fsdp, make, model.sampler, model.passes(), model.options};
    trainer.train(1, 1, 1);
    for (Index i = 0; double const gradient : test::plain_gradients(expected, 0)) {
      expected[i] -= 0.02 * (gradient + (i < test::matrix_size ? 0.5 * expected[i] : 0));
      ++i;
    }
    CHECK(test::largest_difference(model.parts[0].weights(), expected) < 1e-6);
  });
}

TEST_CASE("a trainer refuses parts that share a name, and a second clip") {
  test::once_on_ranks(1, [](Group& world) {
    InParts model{world, 1};
    model.options.clip.max_norm = 1;
    sl::Trainer trainer{model.list, model.sampler, model.passes(), model.options};
    test::check_throws<sl::UsageError>([&] { trainer.clip_with(NeverLonger{}); },
                                       {"a clip already"});
    model.list.push_back(&model.parts.emplace_back(world, "0").fsdp);
    test::check_throws<sl::UsageError>(
        [&] { sl::Trainer const twice{model.list, model.sampler, model.passes()}; },
        {"parts 0 and 1", "0matrix"});
  });
}

TEST_CASE("a model whose own view is the local one exports and loads named tensors") {
  test::ScratchFolder const folder;
  test::once_on_ranks(test::rank_counts().back(), [&](Group& world) {
    test::TwoTensors published{world, "", {.seed = 1}};
    test::TwoTensors model{world};
    published.fsdp.view().kind = model.fsdp.view().kind = sl::ViewKind::local;
    sl::export_weights(world, folder.path() / "export", published.fsdp);
    CHECK(sl::open_tensor_files(world, folder.path() / "export").tensors().size() == 2);
    CHECK_FALSE(test::same_bits(model.weights(), published.weights()));
    sl::load(world, folder.path() / "export", model.fsdp);
    CHECK(test::same_bits(model.weights(), published.weights()));
  });
}
