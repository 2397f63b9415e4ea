#pragma once

#include <span>

#include "kg/model/config.hpp"

namespace kg {

/// `weight` times the loss of one edge, whose scores are its own and then its negatives'. All are
/// divided by the temperature. It leaves the gradient in their place.
float take_loss(Loss loss, std::span<float> scores, float temperature, float weight);

}  // namespace kg
