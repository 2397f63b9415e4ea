#pragma once

#include <shardlib/core/dtype.hpp>

namespace shardlib {

SHARDLIB_BODY DType parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < detail::dtype_names.size(); ++i) {
    if (detail::dtype_names[i] == name) return static_cast<DType>(i);
  }
  throw UsageError("unknown dtype ", detail::quote(name), ". Use one of ",
                   detail::join(detail::dtype_names), '.');
}

namespace detail {

SHARDLIB_BODY void require_state_dtype(std::string_view option, DType dtype) {
  if (dtype == DType::float32 || dtype == DType::bfloat16) return;
  throw UsageError(option, " is ", dtype, ". Use float32 or bfloat16.");
}

}  // namespace detail

}  // namespace shardlib
