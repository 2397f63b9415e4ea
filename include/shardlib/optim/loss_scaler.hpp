#pragma once

#include <shardlib/optim/own_state.hpp>
#include <shardlib/optim/report.hpp>

#include <vector>

namespace shardlib {

/// The defaults are PyTorch's.
struct LossScalerOptions {
  /// The first scale, which is above 0.
  float initial_scale = 65536;
  /// Multiplies the scale after `growth_interval` clean steps. 1 or more.
  float growth_factor = 2;
  /// Multiplies the scale after a step whose norm is not finite. Above 0, and at most 1.
  float backoff_factor = 0.5;
  /// Clean steps in a row after which the scale grows.
  Index growth_interval = 2000;
};

namespace detail {

struct ScalerState {
  Index clean_steps;
  float scale;
  /// What the steps that have had this scale found, until it adapts.
  bool has_overflowed;
  bool has_updated;
};

struct AdaptScale {
  LossScalerOptions options;
  /// Null for a step that was discarded unmeasured.
  StepReport const* report;
  bool adapts;
  ScalerState* state;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (report != nullptr) {
      state->has_overflowed |= !is_finite(report->grad_norm);
      state->has_updated |= !report->skipped;
    }
    if (!adapts) return;
    ScalerState next{state->clean_steps, state->scale, false, false};
    if (state->has_overflowed) {
      float const lower = state->scale * options.backoff_factor;
      next = {0, lower >= 0x1p-126F ? lower : state->scale, false, false};
    } else if (state->has_updated && ++next.clean_steps >= options.growth_interval) {
      float const higher = state->scale * options.growth_factor;
      next = {0, is_finite(higher) ? higher : state->scale, false, false};
    }
    *state = next;
  }
};

template <class Place>
class NormReducer;

}  // namespace detail

/// Keeps fp16 gradients from vanishing. The engine multiplies the gradient of its loss by `scale`,
/// and reports the loss itself unscaled. Give the scaler to an optimizer's or a clipper's `use`:
/// each step then divides the scale out, and adapts it by the one norm that all ranks share.
///
/// It is a `ShardSource`, of "loss_scaler.scale" and "loss_scaler.clean_steps".
template <class Place = Cpu>
class LossScaler : public detail::OwnState<Place> {
 public:
  /// Collective. The host waits for the group's stream.
  /// @throws UsageError if an option is out of range.
  explicit LossScaler(Group<Place> const& group, LossScalerOptions const& options = {});
  /// Its optimizers and clippers stop using it.
  ~LossScaler();

  /// The scale, in the placement's memory, for work that is queued on `stream` before the next
  /// step.
  [[nodiscard]] float const* scale(StreamRef<Place> stream = {}) const;

  /// Waits for the scale. It is not collective.
  [[nodiscard]] float read(StreamRef<Place> stream = {}) const;

 private:
  friend class detail::NormReducer<Place>;

  [[nodiscard]] float const* current(StreamRef<Place> stream) const;
  void attach(detail::NormReducer<Place>& user, void (*forget)(detail::NormReducer<Place>&));
  void set_lent(bool is_lent) const;
  void hear(StepReport const* report, bool adapts, StreamRef<Place> stream);

  LossScalerOptions options_;
  detail::ScalerState* state_;
  std::vector<detail::NormReducer<Place>*> users_;
  /// Makes a user stop using this. It is a pointer so that this class compiles without the user's.
  void (*forget_)(detail::NormReducer<Place>&) = nullptr;
  Index adaptations_ = 0;
  mutable bool is_lent_ = false;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/loss_scaler.ipp>
#endif
