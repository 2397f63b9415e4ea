#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/core/shape.hpp>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace shardlib::detail {

/// What a safetensors header says of one name.
struct HeaderEntry {
  std::string name;
  Shape shape;
  /// It is empty for a dtype that `DType` lacks.
  std::optional<DType> dtype{};
  /// The format's name for the dtype, such as "BF16" or "F8_E4M3".
  std::string_view format_dtype{};
  /// Where its bytes lie, counted from the start of the file.
  Range bytes{};
  /// It has more dimensions than a `Shape` can, so `shape` is flat.
  bool is_too_deep = false;
};

static_assert(std::endian::native == std::endian::little,
              "shardlib: safetensors files are little-endian, and so must the host be");

/// Calls `visit(Range)` for consecutive parts of `range`, each within `bytes` but never empty.
template <class Visit>
void for_each_range(Range range, DType dtype, std::size_t bytes, Visit visit) {
  auto const longest = static_cast<Index>(
      std::max<std::size_t>(std::min(bytes, std::size_t{1} << 30) / size_of(dtype), 1));
  for (Index begin = range.begin; begin < range.end; begin += longest) {
    visit(Range{begin, std::min(begin + longest, range.end)});
  }
}

inline std::uint64_t offset_of(HeaderEntry const& tensor, Index element, DType stored) {
  return static_cast<std::uint64_t>(tensor.bytes.begin) + bytes_of(element, stored);
}

}  // namespace shardlib::detail
