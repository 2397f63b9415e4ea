#pragma once

#include <shardlib/core/config.hpp>

#include <array>
#include <charconv>
#include <chrono>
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
  TextPart(char const* text);

  template <class T>
  TextPart(T const& value)
    requires(!std::is_array_v<T>)
      : value_{static_cast<void const*>(&value)}, append_{append_as<T>} {}

  static std::string joined(std::initializer_list<TextPart> parts);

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

}  // namespace detail

/// Valid UTF-8 that cannot steer a terminal: stray bytes, and controls that are not in `kept`,
/// become `\xNN`. Errors show names and paths this way.
std::string printable(std::string_view bytes, std::string_view kept = {});

namespace detail {

/// A user's text, for a message.
std::string quote(std::string_view raw);
std::string describe_seconds(std::chrono::milliseconds time);

/// For example "1572864 bytes (1.5 MiB)".
std::string describe_bytes(std::uint64_t bytes);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/core/text.ipp>
#endif
