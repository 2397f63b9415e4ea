#pragma once

#include <shardlib/tensor/shard.hpp>

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>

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
inline Selector fewer_dimensions_than(int ndim) {
  return [ndim](TensorInfo const& tensor) { return tensor.shape.ndim() < ndim; };
}

/// Looks in aliases too.
inline Selector name_contains(std::string text) {
  return [text = std::move(text)](TensorInfo const& tensor) {
    auto const has = [&](std::string const& name) { return name.find(text) != std::string::npos; };
    return has(tensor.name) || std::ranges::any_of(tensor.aliases, has);
  };
}

}  // namespace shardlib
