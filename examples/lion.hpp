#pragma once

#include <shardlib/optim/dense_optimizer.hpp>

#include <array>

/// The optimizer of Chen and others (2023), as a user of the library writes it.
struct Lion {
  static constexpr char const* name = "lion";
  static constexpr std::array element_state{"exp_avg"};
  float beta1 = 0.9F, beta2 = 0.99F;

  struct Coefficients {
    float rate, decay, beta1, beta2;
  };
  [[nodiscard]] SHARDLIB_HOST_DEVICE Coefficients coefficients(sl::UpdateRates now) const {
    return {float(now.lr), float(1 - now.lr * now.weight_decay), beta1, beta2};
  }

  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* mean,
                                      Coefficients const& c) {
    weight = weight * c.decay - (mean[0] * c.beta1 + gradient * (1 - c.beta1)).sign() * c.rate;
    mean[0] = mean[0] * c.beta2 + gradient * (1 - c.beta2);
  }
};
