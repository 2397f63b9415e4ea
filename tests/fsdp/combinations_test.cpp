#include <cmath>
#include <memory>
#include <random>
#include <vector>

#include "support/toy_engine.hpp"

// A seeded sample of every strategy, wrapping, offload and prefetch setting, against one plain
// rank.

namespace {

using test::Group;
using test::Index;

struct Combination {
  sl::ShardingOptions options{};
  int wrapping = 0;
  bool offloads = false;
  bool skips_syncs = false;
  bool recomputes = false;

  static Combination draw(std::mt19937& random, int ranks) {
    auto const below = [&](unsigned count) { return static_cast<int>(random() % count); };
    Combination drawn{{.strategy = static_cast<sl::Strategy>(below(4)),
                       .forward_prefetch = below(2) == 0,
                       .backward_prefetch = static_cast<sl::BackwardPrefetch>(below(3)),
                       .limit_all_gathers = 1 + below(3),
                       .copying_gather = below(2) == 0},
                      below(4),
                      below(2) == 0,
                      below(3) == 0,
                      below(2) == 0};
    if (drawn.options.strategy == sl::Strategy::hybrid_shard) {
      drawn.options.shard_ranks = ranks % 2 == 0 ? ranks / 2 : below(2);
    }
    return drawn;
  }

  [[nodiscard]] bool keeps_bits() const {
    return !skips_syncs && options.strategy != sl::Strategy::hybrid_shard;
  }

  [[nodiscard]] std::vector<sl::UnitSpec> units(sl::ModelInfo const& model) const {
    if (wrapping == 0) return {};
    if (wrapping == 1) return sl::wrap::ByKind{"Block"}.units(model);
    if (wrapping == 2) return sl::wrap::BySize{290}.units(model);
    return sl::wrap::ByName{{"h.0", "h.0.inner", "h.1.inner", "h.2", "h.2.inner"}}.units(model);
  }
};

/// The toy engine's maths on any nesting of units. One tensor is frozen, and one is used by only
/// some micro-batches.
class NestedEngine {
 public:
  using Sharded = sl::ShardedModel<float, test::Place>;

  static sl::Model<> model() {
    sl::Model made = test::toy_model(3);
    for (char const* const block : {"h.0", "h.1", "h.2"}) {
      made.add(block + std::string{".inner.weight"}, {33, 9}, sl::init::Normal{0, 0.5});
    }
    made.freeze(made.add("h.1.frozen", {70}, sl::init::Normal{0, 0.5}));
    return made;
  }

  NestedEngine(Group const& world, Combination const& combination)
      : world_{world},
        combination_{combination},
        saved_{test::upload(world, std::vector<float>(starts_.back()))},
        fsdp_{combination.offloads ? make<test::Host>() : make<test::Place>()},
        adamw_{*fsdp_, {.lr = 0.01, .weight_decay = 0.1}} {}

  /// Calls `visit(position, value)` for each weight that this rank holds, and then for each norm.
  template <class Visit>
  void train(Visit visit) {
    constexpr int micro_batches = 7;
    for (int step = 0; step < steps; ++step) {
      for (int first = 0; first < micro_batches; first += world_.size()) {
        bool const is_last = first + world_.size() >= micro_batches;
        sl::Scope const mode = combination_.skips_syncs && (!is_last || step == 1)
                                   ? fsdp_->no_sync()
                                   : sl::Scope{nullptr};
        micro_batch_ = first + world_.rank();
        if (micro_batch_ >= micro_batches) {
          fsdp_->idle(sl::Pass::forward, stream_);
          fsdp_->idle(sl::Pass::backward, stream_);
          continue;
        }
        forward(fsdp_->root());
        fsdp_->begin_backward_pass({test::toy_weight(micro_batch_)}, stream_);
        backward(fsdp_->root(), step);
      }
      visit(starts_.back() + step, sl::step(adamw_, sl::Clip<sl::L2>{3}, stream_).read().grad_norm);
    }
    fsdp_->begin_access(stream_);
    for (sl::Shard const& shard : fsdp_->shards()) {
      Index at = starts_[model_.find(shard.tensor->name).value_or(sl::TensorId{}).index] +
                 shard.part.begin;
      for (float const value :
           test::download(world_, static_cast<float*>(shard.data), shard.part.size()))
        visit(at++, value);
    }
  }

  static constexpr int steps = 3;

 private:
  template <class State>
  std::unique_ptr<Sharded> make() {
    return std::make_unique<sl::FullySharded<test::ExactFp32, test::Place, State>>(
        world_, model_, combination_, combination_.options);
  }

  /// Units' names show their nesting.
  [[nodiscard]] std::vector<sl::Unit> children(sl::Unit parent) const {
    auto const name = [&](std::size_t unit) { return fsdp_->handle({unit}).layout().name(); };
    std::vector<sl::Unit> found;
    for (std::size_t unit = 1; unit < fsdp_->unit_count(); ++unit) {
      std::size_t around = unit - 1;
      while (around > 0 && !name(unit).starts_with(name(around) + '.')) --around;
      if (around == parent.index) found.push_back({unit});
    }
    return found;
  }

  void save(Sharded::Weights parameters) {
    for (std::size_t i = 0; i < model_.tensors().size(); ++i) {
      if (!parameters.has({i})) continue;
      sl::for_each(stream_, parameters[{i}].size(),
                   test::ToyForward<float>{parameters[{i}].data(), saved_.data() + starts_[i]});
    }
  }

  void forward(sl::Unit unit) {
    fsdp_->forward(unit, stream_, [&](auto parameters) {
      save(parameters);
      for (sl::Unit const child : children(unit)) forward(child);
    });
  }

  void backward(sl::Unit unit, int step) {
    if (combination_.recomputes)
      fsdp_->recompute(unit, stream_, [&](auto parameters) { save(parameters); });
    fsdp_->backward(unit, stream_, [&](auto parameters, auto gradients) {
      std::vector<sl::Unit> const inner = children(unit);
      for (auto child = inner.rbegin(); child != inner.rend(); ++child) backward(*child, step);
      for (auto const& entry : gradients.layout().entries()) {
        if (entry.info.name == "h.2.row" && (step == 1 || micro_batch_ != 5)) {
          fsdp_->mark_unused(entry.id, stream_);
          continue;
        }
        // One tensor's gradient comes from what forward saw of the frozen one.
        Index const start = starts_[entry.id.index];
        Index const seen = entry.info.name == "h.0.row" ? starts_[starts_.size() - 2] : start;
        sl::for_each(stream_, entry.range.size(),
                     test::ToyBackward<float>{parameters[entry.id].data(), saved_.data() + seen,
                                              gradients[entry.id].data(), micro_batch_, start});
      }
    });
  }

  Group world_;
  test::Stream stream_ = world_.stream();
  Combination combination_;
  sl::Model<> model_ = model();
  std::vector<Index> starts_ = test::starts_of(model_);
  sl::Buffer<float, test::Place> saved_;
  std::unique_ptr<Sharded> fsdp_;
  sl::AdamW<test::Place> adamw_;
  int micro_batch_ = 0;
};

}  // namespace

TEST_CASE("any combination of options matches one plain rank") {
  test::SharedArray<double> const expected(NestedEngine::model().numel() + NestedEngine::steps);
  test::once_on_ranks(1, [&](Group& world) {
    NestedEngine{world, {}}.train([&](Index i, double value) { expected[i] = value; });
  });
  for (int const ranks : {1, 2, 3, 4, 6}) {
    test::on_ranks(ranks, [&](Group& world) {
      std::mt19937 random{static_cast<unsigned>(ranks)};
      for (int trial = 0; trial < (ranks == 6 ? 6 : 12); ++trial) {
        CAPTURE(trial);
        Combination combination = Combination::draw(random, ranks);
        if (trial < 2 && ranks >= 4) {
          combination.options.strategy = sl::Strategy::hybrid_shard;
          combination.options.shard_ranks = 2;
          combination.offloads = combination.skips_syncs = trial == 0;
        }
        double const tolerance = combination.keeps_bits() ? 0 : 2e-5;
        int misses = 0;
        NestedEngine{world, combination}.train([&](Index i, double value) {
          misses += std::abs(value - expected[i]) <= tolerance * (1 + std::abs(value)) ? 0 : 1;
        });
        CHECK(misses == 0);
      }
    });
  }
}
