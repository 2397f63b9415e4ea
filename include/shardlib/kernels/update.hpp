#pragma once

#include <shardlib/core/pack.hpp>
#include <shardlib/kernels/block_codec.hpp>

namespace shardlib::detail {

/// What a step has decided, for one group of parameters. It is computed on the device.
template <class Coefficients>
struct UpdatePlan {
  bool skip;
  /// Divides by the total weight and clips.
  float gradient_factor;
  Coefficients coefficients;
  /// Keys stochastic rounding. It differs with each update.
  std::uint32_t noise = 0;
};

/// The whole update in one pass: scale the gradient, advance the state and the master, and write
/// the next compute copy.
template <class Formula>
struct Update {
  FloatArray master;
  FloatArray gradient;
  /// Null where the engine computes with the master itself.
  FloatArray compute;
  void* state[Formula::state_count];
  UpdatePlan<typename Formula::Coefficients> const* plan;
  DType state_dtype = DType::float32;
  /// Of the first element, for `store_unbiased`.
  std::uint32_t position = 0;
  /// With a codec, these take the place of the compute copy.
  BlockCodes codes{};

  [[nodiscard]] SHARDLIB_INLINE EncodeBlocks next() const { return {master, codes}; }

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return are_aligned(master.data, gradient.data, compute.data);  // the state always is
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    if (plan->skip) return;
    Pack values[Formula::state_count];
    for (int k = 0; k < Formula::state_count; ++k) {
      values[k] = state[k] == nullptr ? Pack{0} : Pack::load(FloatArray{state[k], state_dtype}, i);
    }
    Pack weight = Pack::load(master, i);
    Formula::advance(weight, Pack::load(gradient, i) * plan->gradient_factor, values,
                     plan->coefficients);
    for (int k = 0; k < Formula::state_count; ++k) {
      if (state[k] != nullptr)
        values[k].store_unbiased({state[k], state_dtype}, i, position, plan->noise);
    }
    weight.store_unbiased(master, i, position, plan->noise);
    if (compute.data != nullptr) weight.store(compute, i);
  }

  [[nodiscard]] bool is_usual() const {
    return !plan->skip && master.dtype == DType::float32 && gradient.dtype == DType::float32 &&
           state_dtype == DType::float32 &&
           (compute.dtype == DType::bfloat16 || compute.data == nullptr);
  }

  /// `apply` over a range, for CPUs. Constant dtypes, and a plan that no store can alias, leave a
  /// shorter loop, so more loads are in flight: 5 to 10% faster.
  template <class Pack>
  __attribute__((always_inline)) void apply_usual(Index begin, Index end) const {
    auto const own_plan = *plan;
    Update usual = *this;
    usual.plan = &own_plan;
    usual.master.dtype = usual.gradient.dtype = usual.state_dtype = DType::float32;
    usual.compute.dtype = DType::bfloat16;
    for (Index i = begin; i < end; i += Pack::width) usual.template apply<Pack>(i);
  }
};

/// Adam with decoupled weight decay (Loshchilov and Hutter, 2019).
struct AdamWFormula {
  static constexpr int state_count = 2;

  struct Coefficients {
    float decay;  ///< 1 - rate * weight decay
    float beta1;
    float one_minus_beta1;
    float beta2;
    float one_minus_beta2;
    float step_size;   ///< rate / (1 - beta1^t)
    float root_scale;  ///< 1 / sqrt(1 - beta2^t)
    float eps;
  };

  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* state,
                                      Coefficients const& c) {
    Pack& mean = state[0];
    Pack& square = state[1];
    mean = mean * c.beta1 + gradient * c.one_minus_beta1;
    square = square * c.beta2 + gradient * gradient * c.one_minus_beta2;
    weight = weight * c.decay - mean * c.step_size / (square.sqrt() * c.root_scale + c.eps);
  }
};

/// Gradient descent with momentum, and with weight decay as an L2 penalty.
struct SgdFormula {
  static constexpr int state_count = 1;

  struct Coefficients {
    float rate;
    float weight_decay;
    float momentum;
    bool nesterov;
  };

  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* state,
                                      Coefficients const& c) {
    Pack& velocity = state[0];
    Pack const penalised = gradient + weight * c.weight_decay;
    velocity = velocity * c.momentum + penalised;
    weight = weight - (c.nesterov ? penalised + velocity * c.momentum : velocity) * c.rate;
  }
};

}  // namespace shardlib::detail
