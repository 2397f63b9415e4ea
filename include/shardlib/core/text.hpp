#pragma once

#include <shardlib/core/config.hpp>

#include <array>
#include <chrono>
#include <cstdio>
#include <string>
#include <string_view>
#include <type_traits>

namespace shardlib::detail {

template <class T>
void append(std::string& text, T const& value) {
  if constexpr (std::is_convertible_v<T const&, std::string_view>) {
    text += std::string_view{value};
  } else if constexpr (std::is_same_v<T, char>) {
    text += value;
  } else if constexpr (std::is_integral_v<T>) {
    text += std::to_string(value);
  } else if constexpr (std::is_floating_point_v<T>) {
    std::array<char, 32> digits{};
    std::snprintf(digits.data(), digits.size(), "%.9g", static_cast<double>(value));
    text += digits.data();
  } else {
    text += to_string(value);
  }
}

/// Joins strings, numbers and anything that has a `to_string`.
template <class... Parts>
std::string concat(Parts const&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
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

/// A user's text in quotes, with control bytes escaped so that a terminal shows it as it is.
inline std::string quote(std::string_view raw) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string text = "'";
  for (char const c : raw) {
    auto const byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7f) {
      text += concat("\\x", hex[byte >> 4], hex[byte & 15]);
    } else {
      text += c;
    }
  }
  return text + "'";
}

inline std::string describe_seconds(std::chrono::milliseconds time) {
  return concat(static_cast<double>(time.count()) / 1000, " s");
}

/// For example "1572864 bytes (1.5 MiB)".
inline std::string describe_bytes(std::uint64_t bytes) {
  if (bytes < 1024) return concat(bytes, " bytes");
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto scaled = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; scaled >= 1024; ++unit) scaled /= 1024;
  std::array<char, 16> digits{};
  std::snprintf(digits.data(), digits.size(), "%.1f", scaled);
  return concat(bytes, " bytes (", digits.data(), ' ', units.at(unit), ')');
}

}  // namespace shardlib::detail
