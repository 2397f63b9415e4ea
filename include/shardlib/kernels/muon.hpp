#pragma once

#include <shardlib/kernels/update.hpp>

// The element-wise parts of Muon (Jordan and others, 2024).

namespace shardlib::detail {

/// Advances the momentum. What it writes in place of a weight is the direction of the step.
struct MuonFormula {
  static constexpr int state_count = 1;

  struct Coefficients {
    float momentum;
    float one_minus_momentum;
    bool nesterov;
    float rate;
    float decay;  ///< 1 - rate * weight decay
  };

  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& direction, Pack const& gradient, Pack* state,
                                      Coefficients const& c) {
    Pack const fresh = gradient * c.one_minus_momentum;
    state[0] = state[0] * c.momentum + fresh;
    direction = c.nesterov ? state[0] * c.momentum + fresh : state[0];
  }
};

/// Moves the master along a direction that has been orthogonalised.
struct Descend {
  FloatArray master;
  FloatArray compute;
  float const* direction;
  /// Suits the rate to the matrix's shape.
  float rate_factor;
  UpdatePlan<MuonFormula::Coefficients> const* plan;
  std::uint32_t position;
  BlockCodes codes;

  [[nodiscard]] SHARDLIB_INLINE EncodeBlocks next() const { return {master, codes}; }

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return are_aligned(master.data, compute.data);
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    if (plan->skip) return;
    Pack const weight = Pack::load(master, i) * plan->coefficients.decay -
                        Pack::load(direction, i) * rate_factor * plan->coefficients.rate;
    weight.store_unbiased(master, i, position, plan->noise);
    if (compute.data != nullptr) weight.store(compute, i);
  }
};

/// x = a x + b y, with the two factors in the kernel's memory.
struct Combine {
  float* x;
  float const* y;
  float const* factors;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(x, y); }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    (Pack::load(x, i) * factors[0] + Pack::load(y, i) * factors[1]).store(x, i);
  }
};

}  // namespace shardlib::detail
