#pragma once

#include <shardlib/core/config.hpp>

#include <array>
#include <bit>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

namespace shardlib {
namespace detail {

template <class T>
void append(std::string& text, T const& value) {
  if constexpr (std::is_convertible_v<T const&, std::string_view>) {
    text += std::string_view{value};
  } else if constexpr (std::is_same_v<T, char>) {
    text += value;
  } else if constexpr (std::is_integral_v<T>) {
    text += std::to_string(value);
  } else if constexpr (std::is_floating_point_v<T>) {
    std::array<char, 32> digits{};  // not by printf, whose decimal mark follows the locale
    std::to_chars(digits.data(), &digits.back(), static_cast<double>(value),
                  std::chars_format::general, 9);
    text += digits.data();
  } else {
    text += to_string(value);
  }
}

/// A borrowed part of a message. Its type is erased, so that each message is not compiled anew.
class TextPart {
 public:
  TextPart(char const* text)
      : value_{text},
        append_{[](std::string& to, void const* value) { to += static_cast<char const*>(value); }} {
  }

  template <class T>
  TextPart(T const& value)
    requires(!std::is_array_v<T>)
      : value_{static_cast<void const*>(&value)}, append_{append_as<T>} {}

  SHARDLIB_NOINLINE static std::string joined(std::initializer_list<TextPart> parts) {
    std::string text;
    for (TextPart const& part : parts) part.append_(text, part.value_);
    return text;
  }

 private:
  template <class T>
  static void append_as(std::string& to, void const* value) {
    append(to, *static_cast<T const*>(value));
  }

  void const* value_;
  void (*append_)(std::string&, void const*);
};

/// Joins strings, numbers and anything that has a `to_string`.
template <class... Parts>
std::string concat(Parts const&... parts) {
  return TextPart::joined({parts...});
}

template <class Items>
std::string join(Items const& items, std::string_view separator = ", ") {
  std::string text;
  std::string_view gap;
  for (auto const& item : items) {
    text += gap;
    append(text, item);
    gap = separator;
  }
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

/// Valid UTF-8 that cannot steer a terminal: stray bytes, and controls that are not in `kept`,
/// become `\xNN`. Errors show names and paths this way.
SHARDLIB_NOINLINE inline std::string printable(std::string_view bytes, std::string_view kept = {}) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string text;
  while (!bytes.empty()) {
    auto const byte = static_cast<unsigned char>(bytes.front());
    bool const is_kept = kept.find(bytes.front()) != std::string_view::npos;
    std::size_t const length = is_kept ? 1 : detail::printable_length(bytes);
    length > 0 ? text.append(bytes.substr(0, length))
               : text.append({'\\', 'x', hex[byte >> 4], hex[byte & 15]});
    bytes.remove_prefix(length > 0 ? length : 1);
  }
  return text;
}

namespace detail {

/// A user's text, for a message.
SHARDLIB_NOINLINE inline std::string quote(std::string_view raw) {
  return concat('\'', printable(raw), '\'');
}

inline std::string describe_seconds(std::chrono::milliseconds time) {
  return concat(static_cast<double>(time.count()) / 1000, " s");
}

/// For example "1572864 bytes (1.5 MiB)".
SHARDLIB_NOINLINE inline std::string describe_bytes(std::uint64_t bytes) {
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
