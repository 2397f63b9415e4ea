#pragma once

#include <shardlib/tensor/shard.hpp>

#include <optional>
#include <string>

namespace shardlib {

/// Tensors that an optimizer treats apart. A tensor is in the first group that selects it, and what
/// a group leaves unset is the optimizer's.
struct ParameterGroup {
  /// Required. It is called only while the optimizer is made, and must agree on every rank.
  Selector select;
  /// The base rate, to which the optimizer's schedule applies.
  std::optional<double> lr{};
  /// Give 0 to exempt these tensors.
  std::optional<double> weight_decay{};
};

/// Selects biases and norm weights, given 2.
Selector fewer_dimensions_than(int ndim);

/// Looks in aliases too.
Selector name_contains(std::string text);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/parameter_group.ipp>
#endif
