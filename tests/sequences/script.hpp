#pragma once

// Random models, and random sequences of calls on them. They are plain data, the same on every
// rank.

#include <shardlib/checkpoint/views.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/kernels/norm.hpp>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

namespace test {

using sl::Index;

/// A tensor of the model. Unit 0 is the root.
struct TensorPlan {
  std::string name;
  std::size_t unit;
  Index size;
  /// Its optimizer, or -1 for none.
  int optimizer;
  /// It is in a group whose rate is 0.
  bool is_held_still;
};

struct OptimizerPlan {
  bool is_adamw;
  double lr;
  double momentum;
  double weight_decay;
};

/// How one launch shards the model.
struct Layout {
  int ranks;
  enum class Transport : std::uint8_t { shared, copying, custom } transport;
  sl::ShardingOptions options;
};

struct MicroBatchPlan {
  int number;
  float weight;
  /// Bits by tensor.
  unsigned unused;
  bool overflows;
};

struct Action {
  enum class Kind : std::uint8_t {
    passes,
    root_twice,
    step,
    discard,
    freeze,
    set_rates,
    read,
    write,
    look_at_average,
    restart
  };

  Kind kind;
  /// Bits by unit, that passes leave out, or by tensor, that are frozen.
  unsigned mask = 0;
  std::vector<MicroBatchPlan> batches{};
  /// Passes do not sync; a step forgets its last turn; a write omits `end_write`.
  bool is_odd = false;
  /// The optimizers that step together, turn by turn.
  std::vector<std::vector<int>> turns{};
  sl::Norm norm = sl::Norm::l2;
  /// A clip's limit, a factor of the rates, or what a write adds.
  double number = 0;
  Layout layout{};
  sl::ViewKind view = sl::ViewKind::sharded;
};

inline constexpr float first_scale = 4;
inline constexpr Index growth_interval = 3;
inline constexpr Index warmup_steps = 2;
inline constexpr Index total_steps = 9;
inline constexpr double least_rate = 0.05;
inline constexpr double adam_eps = 0.01;
inline constexpr double ema_decay = 0.75;

/// These have so few bits that bfloat16 holds them.
inline float first_weight(std::size_t tensor, Index element) {
  return static_cast<float>((static_cast<Index>(tensor) * 5 + element * 3) % 17 - 8) / 8;
}
inline float gradient_of(int batch, std::size_t tensor, Index element) {
  return static_cast<float>(
             (Index{batch} * 29 + static_cast<Index>(tensor) * 7 + element * 13) % 37 - 15) /
         16;
}
inline float loss_of(int batch) { return static_cast<float>(batch % 11) / 4; }

/// A model, and the public calls to make on it.
class Script {
 public:
  explicit Script(unsigned seed) : random_{seed} {
    for (int i = 0, count = 1 + below(3); i < count; ++i)
      optimizers.push_back({chance(2), 0.125 * (1 + below(3)), 0.5 * below(2), 0.125 * below(2)});
    for (std::size_t unit = 0; unit < units; ++unit) {
      for (int i = 0, count = 1 + below(3); i < count; ++i) {
        std::string const name =
            (unit == 0 ? "top" : "block" + std::to_string(unit)) + ".w" + std::to_string(i);
        tensors.push_back({name, unit, 1 + below(chance(2) ? 9 : 300),
                           chance(9) ? -1 : below(std::ssize(optimizers)), chance(7)});
      }
    }
    // An optimizer with no tensor has no part in the model.
    for (std::size_t i = 0; i < optimizers.size(); ++i)
      tensors.push_back({"top.own" + std::to_string(i), chance(2) ? 0 : units - 1, 3,
                         static_cast<int>(i), false});
    scaler_on = chance(2) ? below(std::ssize(optimizers)) : -1;
    layout = draw_layout();
    for (int i = 0, count = 5 + below(30); i < count; ++i) actions.push_back(draw_action());
  }

 private:
  std::mt19937 random_;
  int batches_ = 0;

  int below(Index count) { return static_cast<int>(random_() % static_cast<unsigned>(count)); }
  bool chance(int one_in) { return below(one_in) == 0; }
  unsigned sparse_bits() {
    auto const bits = static_cast<unsigned>(random_());
    return bits & bits >> 16;
  }

  Layout draw_layout() {
    Layout drawn{1 + below(chance(8) ? 8 : 4),
                 static_cast<Layout::Transport>(below(3)),
                 {.strategy = static_cast<sl::Strategy>(below(4))}};
    if (drawn.options.strategy == sl::Strategy::hybrid_shard)
      drawn.options.shard_ranks = drawn.ranks % 2 == 0 ? 2 : drawn.ranks;
    drawn.options.limit_all_gathers = 1 + below(3);
    drawn.options.backward_prefetch = static_cast<sl::BackwardPrefetch>(below(3));
    drawn.options.copying_gather = drawn.transport == Layout::Transport::copying;
    drawn.options.overwrites_gradients = chance(2);
    drawn.options.check_access = chance(5);
    drawn.options.gives_sums = gives_sums;
    return drawn;
  }

  Action draw_action() {
    using Kind = Action::Kind;
    int const roll = below(40);
    if (roll < 14) return draw_passes();
    if (roll < 26) return draw_step();
    if (roll < 27) return {Kind::discard};
    if (roll < 30) return {Kind::freeze, chance(3) ? 0 : sparse_bits()};
    if (roll < 32) return {.kind = Kind::set_rates, .number = 0.25 * below(6)};
    if (roll < 33) return {Kind::read};
    if (roll < 35) return {.kind = Kind::write, .is_odd = chance(3), .number = 0.25};
    if (roll < 36) return {Kind::look_at_average};
    if (roll < 37 && !announces) return {Kind::root_twice};
    return {.kind = Kind::restart,
            .layout = draw_layout(),
            .view = static_cast<sl::ViewKind>(below(3))};
  }

  Action draw_passes() {
    Action passes{.kind = Action::Kind::passes,
                  .mask = chance(3) ? sparse_bits() & ~1U : 0,
                  .is_odd = chance(4)};
    for (int i = 0, count = 1 + below(6); i < count; ++i) {
      passes.batches.push_back({batches_++, announces ? static_cast<float>(below(5)) : 1,
                                chance(3) ? sparse_bits() : 0, chance(25)});
    }
    return passes;
  }

  Action draw_step() {
    Action step{.kind = Action::Kind::step,
                .norm = static_cast<sl::Norm>(below(3)),
                .number = 0.5 * below(4)};
    int const first = below(std::ssize(optimizers));
    for (int i = 0; i < std::ssize(optimizers); ++i) {
      if (i == 0 || chance(2)) step.turns.emplace_back();
      step.turns.back().push_back((first + i) % static_cast<int>(optimizers.size()));
    }
    step.is_odd = step.turns.size() > 1 && chance(8);
    return step;
  }

 public:
  std::size_t units = 1 + static_cast<std::size_t>(below(4));
  bool is_bf16 = chance(2);
  /// Whether the engine calls `begin_backward_pass`.
  bool announces = !chance(4);
  bool gives_sums = chance(4);
  bool has_schedule = chance(2);
  bool is_unbiased = chance(2);
  /// The one optimizer that is given the loss scaler, or -1.
  int scaler_on = -1;
  std::vector<TensorPlan> tensors;
  std::vector<OptimizerPlan> optimizers;
  Layout layout{};
  std::vector<Action> actions;
};

}  // namespace test
