#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/core/shape.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// A safetensors file is an 8-byte length, a JSON header of that length, and then the tensors' bytes
// with no gaps. This is what the reader and the writer share.

namespace shardlib::detail {

inline constexpr std::size_t length_bytes = sizeof(std::uint64_t);
/// The limit that the safetensors format sets.
inline constexpr std::size_t max_header_bytes = 100'000'000;
inline constexpr std::string_view metadata_key = "__metadata__";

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

struct SafetensorsHeader {
  /// A parsed header has them sorted by name.
  std::vector<HeaderEntry> tensors;
  std::map<std::string, std::string> metadata;
};

struct FormatDType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype{};
};

inline constexpr std::array<FormatDType, 22> format_dtypes{{
    {"F32", 32, DType::float32},
    {"BF16", 16, DType::bfloat16},
    {"F16", 16, DType::float16},
    {"F64", 64, DType::float64},
    {"I8", 8, DType::int8},
    {"U8", 8, DType::uint8},
    {"I16", 16, DType::int16},
    {"U16", 16, DType::uint16},
    {"I32", 32, DType::int32},
    {"U32", 32, DType::uint32},
    {"I64", 64, DType::int64},
    {"U64", 64, DType::uint64},
    {"BOOL", 8, DType::boolean},
    {"C64", 64},
    {"F8_E4M3", 8},
    {"F8_E5M2", 8},
    {"F8_E8M0", 8},
    {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F4", 4},
}};

/// The format's dtype of this name, or null.
FormatDType const* find_format_dtype(std::string_view name);
FormatDType const& format_dtype_of(DType dtype);

/// The bytes of `count` elements of so many bits, or nothing if they end in mid-byte.
std::optional<Index> packed_bytes(Index count, int bits);

/// Sorts by name, and returns an item whose name occurs twice, or null.
template <class Item>
Item const* sort_and_find_repeat(std::vector<Item>& items) {
  std::ranges::sort(items, {}, &Item::name);
  auto const repeat = std::ranges::adjacent_find(items, {}, &Item::name);
  return repeat == items.end() ? nullptr : &*repeat;
}

/// The item of this name, or null.
/// @pre The items are sorted by name.
template <class Items>
typename Items::value_type const* find_by_name(Items const& items, std::string_view name) {
  auto const found = std::ranges::lower_bound(
      items, name, {}, [](auto const& item) { return std::string_view{item.name}; });
  return found != items.end() && found->name == name ? &*found : nullptr;
}

/// Whether the product of the extents, and each of them alone, is within `Shape::max_elements`.
bool is_within_limits(Shape const& shape);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/safetensors_format.ipp>
#endif
