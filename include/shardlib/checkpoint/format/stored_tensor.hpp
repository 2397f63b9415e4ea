#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/core/shape.hpp>

#include <functional>
#include <map>
#include <string>

namespace shardlib {

/// A whole tensor on disk, however many files hold its pieces.
struct StoredTensor {
  std::string name;  ///< The name in the files, before any `rename`.
  /// The shape and dtype that it is read in. A dtype that `DType` lacks is read as its bits: C64 as
  /// uint64, and the 8-, 6- and 4-bit floats as uint8, with the last dimension counted in bytes.
  Shape shape;
  DType dtype = DType::float32;  ///< The type of the elements that `shape` counts.
  /// The format's own name for the dtype, such as "BF16" or "F8_E4M3", and its own shape.
  std::string_view format_dtype{};
  Shape format_shape{};  ///< Differs from `shape` only for floats of under 8 bits.
  /// Whether row r is the private state of rank r.
  bool per_rank = false;
  /// It has more dimensions than a `Shape` can, so its shapes are flat, and reading it is refused.
  bool is_too_deep = false;
};

/// Small values by name, as text.
using Values = std::map<std::string, std::string, std::less<>>;

namespace detail {

/// Two sentences on a passed-over object of PyTorch's that has tensors inside.
inline std::string describe_unread(std::string_view name, std::string_view what) {
  return concat("Only Python can rebuild ", quote(name), " (", what, "). If you need those, save ",
                "its state_dict(), or plain tensors under keys that are strings.");
}

struct HeaderEntry;

/// Throws for a tensor of too many dimensions. `subject` names what holds it.
void require_within_limits(StoredTensor const& tensor, std::string_view subject);

StoredTensor stored_as(std::string name, Shape const& shape, DType dtype);

StoredTensor stored_as(HeaderEntry const& tensor);

/// Gives `tensor`, which describes one piece, the shape of the whole.
void widen(StoredTensor& tensor, Shape const& whole);
HeaderEntry to_store(StoredTensor const& tensor);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/stored_tensor.ipp>
#endif
