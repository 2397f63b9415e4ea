#pragma once

#include <shardlib/optim/parameter_group.hpp>

#include <algorithm>
#include <utility>

namespace shardlib {

SHARDLIB_BODY Selector name_contains(std::string text) {
  return [text = std::move(text)](TensorInfo const& tensor) {
    auto const has = [&](std::string const& name) { return name.find(text) != std::string::npos; };
    return has(tensor.name) || std::ranges::any_of(tensor.aliases, has);
  };
}

SHARDLIB_BODY Selector fewer_dimensions_than(int ndim) {
  return [ndim](TensorInfo const& tensor) { return tensor.shape.ndim() < ndim; };
}

}  // namespace shardlib
