#pragma once

#include <shardlib/core/text.hpp>

#include <algorithm>
#include <bit>
#include <cstdio>

namespace shardlib {

namespace detail {

SHARDLIB_BODY TextPart::TextPart(char const* text)
    : value_{text},
      append_{[](std::string& to, void const* value) { to += static_cast<char const*>(value); }} {}

SHARDLIB_BODY SHARDLIB_NOINLINE std::string TextPart::joined(
    std::initializer_list<TextPart> parts) {
  std::string text;
  for (TextPart const& part : parts) part.append_(text, part.value_);
  return text;
}

/// Whether it starts a new line, or changes the direction of the text around it.
constexpr bool is_layout_control(unsigned code) {
  return code == 0x61c || code == 0x200e || code == 0x200f || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

/// The bytes of the UTF-8 character that `text` starts with, or 0 for a control or a stray byte.
inline std::size_t printable_length(std::string_view text) {
  auto const first = static_cast<unsigned char>(text.front());
  auto const length = static_cast<std::size_t>(std::countl_one(first));
  if (length == 0) return first >= ' ' && first != 0x7f ? 1 : 0;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  unsigned code = first & (0x7fU >> length);
  for (char const next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  // Smaller codes have a shorter form or, below 0xa0, are controls.
  constexpr std::array<unsigned, 3> smallest{0xa0, 0x800, 0x10000};
  bool const is_surrogate = code >= 0xd800 && code <= 0xdfff;
  bool const is_valid = code >= smallest.at(length - 2) && code <= 0x10ffff && !is_surrogate;
  return is_valid && !is_layout_control(code) ? length : 0;
}

}  // namespace detail

SHARDLIB_BODY SHARDLIB_NOINLINE std::string printable(std::string_view bytes,
                                                      std::string_view kept) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string text;
  while (!bytes.empty()) {
    auto const byte = static_cast<unsigned char>(bytes.front());
    bool const is_kept = kept.find(bytes.front()) != std::string_view::npos;
    std::size_t const length = is_kept ? 1 : detail::printable_length(bytes);
    if (length > 0) {
      text += bytes.substr(0, length);
    } else {
      text += {'\\', 'x', hex[byte >> 4], hex[byte & 15]};
    }
    bytes.remove_prefix(length > 0 ? length : 1);
  }
  return text;
}

namespace detail {

SHARDLIB_BODY SHARDLIB_NOINLINE std::string quote(std::string_view raw) {
  return concat('\'', printable(raw), '\'');
}

SHARDLIB_BODY std::string describe_seconds(std::chrono::milliseconds time) {
  return concat(static_cast<double>(time.count()) / 1000, " s");
}

SHARDLIB_BODY SHARDLIB_NOINLINE std::string describe_bytes(std::uint64_t bytes) {
  if (bytes < 1024) return concat(bytes, " bytes");
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto scaled = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; scaled >= 1024; ++unit) scaled /= 1024;
  std::array<char, 16> digits{};
  std::snprintf(digits.data(), digits.size(), "%.1f", scaled);
  return concat(bytes, " bytes (", digits.data(), ' ', units.at(unit), ')');
}

}  // namespace detail

}  // namespace shardlib
