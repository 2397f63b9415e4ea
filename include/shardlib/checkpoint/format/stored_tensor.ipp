#pragma once

#include <shardlib/checkpoint/format/safetensors_format.hpp>
#include <shardlib/checkpoint/format/stored_tensor.hpp>

namespace shardlib::detail {

SHARDLIB_BODY StoredTensor stored_as(HeaderEntry const& tensor) {
  int const bits = find_format_dtype(tensor.format_dtype)->bits;
  StoredTensor stored{tensor.name,
                      tensor.shape,
                      tensor.dtype.value_or(bits == 64 ? DType::uint64 : DType::uint8),
                      tensor.format_dtype,
                      tensor.shape,
                      false,
                      tensor.is_too_deep};
  if (bits >= 8) return stored;
  int const last = tensor.shape.ndim() - 1;
  if (auto const row_bytes = packed_bytes(tensor.shape[last], bits)) {
    stored.shape[last] = *row_bytes;
  } else {
    stored.shape = {tensor.bytes.size()};  // its rows end in mid-byte
  }
  return stored;
}

SHARDLIB_BODY void widen(StoredTensor& tensor, Shape const& whole) {
  if (whole == tensor.shape) return;
  int const bits = find_format_dtype(tensor.format_dtype)->bits;
  tensor.format_shape = tensor.shape = whole;
  if (bits < 8) tensor.format_shape[whole.ndim() - 1] = whole[whole.ndim() - 1] * 8 / bits;
}

SHARDLIB_BODY HeaderEntry to_store(StoredTensor const& tensor) {
  Range const bytes{0, static_cast<Index>(bytes_of(tensor.shape.numel(), tensor.dtype))};
  return {tensor.name, tensor.format_shape, tensor.dtype, tensor.format_dtype, bytes};
}

SHARDLIB_BODY StoredTensor stored_as(std::string name, Shape const& shape, DType dtype) {
  return {std::move(name), shape, dtype, format_dtype_of(dtype).name, shape};
}

SHARDLIB_BODY void require_within_limits(StoredTensor const& tensor, std::string_view subject) {
  if (!tensor.is_too_deep) return;
  throw FileError(quote(tensor.name), " in ", subject, " has more than the limit of ",
                  Shape::max_dimensions, " dimensions. Leave it out, or reshape it.");
}

}  // namespace shardlib::detail
