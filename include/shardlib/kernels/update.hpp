#pragma once

#include <shardlib/kernels/block_codec.hpp>
#include <shardlib/kernels/rule.hpp>

// The passes of a dense update.

namespace shardlib::detail {

/// Where an update leaves a shard's new weights.
struct WeightArrays {
  FloatArray master;
  /// Null where the engine computes with the master itself.
  FloatArray compute{};
  /// The place of the first element in the noise of `store_unbiased`.
  std::uint32_t position = 0;
  /// With a codec, these take the place of the compute copy.
  BlockCodes codes{};

  template <class Pack>
  SHARDLIB_INLINE void store(Pack const& weight, Index i, std::uint32_t noise) const {
    if (master.dtype == DType::float16) {
      weight.store_unbiased(static_cast<fp16*>(master.data), i, position, noise);
    } else {
      weight.store_unbiased(master, i, position, noise);
    }
    if (compute.data != nullptr) weight.store(compute, i);
  }
};

/// The whole update in one pass: scale the gradient, advance the state and the master, and write
/// the next compute copy. A matrix rule writes a direction in place of the master.
template <class Rule>
struct Update {
  WeightArrays weights;
  FloatArray gradient;
  UpdatePlan<typename Rule::Coefficients> const* plan;
  DType state_dtype = DType::float32;
  /// Null where the rule's settings need no state.
  void* state[state_slots<Rule>]{};

  [[nodiscard]] SHARDLIB_INLINE EncodeBlocks next() const {
    return {weights.master, weights.codes};
  }

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    // All arrays of the state are aligned alike.
    return are_aligned(weights.master.data, gradient.data, weights.compute.data, state[0]);
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    if (plan->skip) return;
    Pack values[state_slots<Rule>];
    for (int k = 0; k < state_count<Rule>; ++k) {
      values[k] = state[k] == nullptr ? Pack{0} : Pack::load(FloatArray{state[k], state_dtype}, i);
    }
    Pack weight = HasDescent<Rule> ? Pack{0} : Pack::load(weights.master, i);
    Rule::advance(weight, Pack::load(gradient, i) * plan->gradient_factor, values,
                  plan->coefficients);
    for (int k = 0; k < state_count<Rule>; ++k) {
      if (state[k] != nullptr)
        values[k].store_unbiased({state[k], state_dtype}, i, weights.position, plan->noise());
    }
    weights.store(weight, i, plan->noise());
  }

  [[nodiscard]] bool is_usual() const {
    return !plan->skip && weights.master.dtype == DType::float32 &&
           gradient.dtype == DType::float32 && state_dtype == DType::float32 &&
           (weights.compute.dtype == DType::bfloat16 || weights.compute.data == nullptr);
  }

  /// `apply` over a range, for CPUs. Constant dtypes, and a plan that no store can alias, leave a
  /// shorter loop, so more loads are in flight: 5 to 10% faster.
  template <class Pack>
  __attribute__((always_inline)) void apply_usual(Index begin, Index end) const {
    auto const own_plan = *plan;
    Update usual = *this;
    usual.plan = &own_plan;
    usual.weights.master.dtype = usual.gradient.dtype = usual.state_dtype = DType::float32;
    usual.weights.compute.dtype = DType::bfloat16;
    for (Index i = begin; i < end; i += Pack::width) usual.template apply<Pack>(i);
  }
};

/// The last pass of a matrix rule, which moves the master along the transformed direction.
template <class Rule>
struct Descend {
  WeightArrays weights;
  float const* direction;
  /// Multiplies the direction, to suit the matrix's shape.
  float scale;
  UpdatePlan<typename Rule::Coefficients> const* plan;

  [[nodiscard]] SHARDLIB_INLINE EncodeBlocks next() const {
    return {weights.master, weights.codes};
  }

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return are_aligned(weights.master.data, weights.compute.data, direction);
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    if (plan->skip) return;
    Pack weight = Pack::load(weights.master, i);
    Rule::descend(weight, Pack::load(direction, i) * scale, plan->coefficients);
    weights.store(weight, i, plan->noise());
  }
};

}  // namespace shardlib::detail
