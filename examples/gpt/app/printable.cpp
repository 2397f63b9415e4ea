#include <array>
#include <bit>
#include <cstddef>

#include "gpt/app/printable.hpp"

namespace gpt {
namespace {

/// The bytes of the printable character that `text` starts with, or 0.
std::size_t printable_length(std::string_view text) {
  auto const first = static_cast<unsigned char>(text.front());
  auto const length = static_cast<std::size_t>(std::countl_one(first));
  if (length == 0) return (first >= ' ' && first != 0x7f) || first == '\n' || first == '\t' ? 1 : 0;
  if (length == 1 || length > 4 || length > text.size()) return 0;

  unsigned code = first & (0x7fU >> length);
  for (char const next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  // Smaller codes have a shorter form or, below 0xa0, are controls.
  constexpr std::array<unsigned, 3> smallest{0xa0, 0x800, 0x10000};
  bool const is_surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= smallest.at(length - 2) && code <= 0x10ffff && !is_surrogate ? length : 0;
}

}  // namespace

std::string printable(std::string_view bytes) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text;
  while (!bytes.empty()) {
    std::size_t const length = printable_length(bytes);
    auto const byte = static_cast<unsigned char>(bytes.front());
    text += length > 0 ? std::string{bytes.substr(0, length)}
                       : std::string{'\\', 'x', digits[byte >> 4], digits[byte & 15]};
    bytes.remove_prefix(length > 0 ? length : 1);
  }
  return text;
}

}  // namespace gpt
