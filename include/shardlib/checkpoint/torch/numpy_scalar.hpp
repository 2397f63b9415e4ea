#pragma once

#include <shardlib/checkpoint/torch/pickle.hpp>
#include <shardlib/core/float16.hpp>

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>

// NumPy pickles a scalar as a call of `scalar` with its dtype and its bytes.

namespace shardlib::detail {

using NumPyScalar = std::variant<bool, Index, std::uint64_t, double>;

/// The value of exactly so many bytes, the lowest first. Protocol 2 has no bytes, and writes a call
/// that encodes a text as Latin-1. The pickle has that text in UTF-8.
inline std::optional<std::uint64_t> bits_in(Pickled object, std::size_t bytes) {
  bool const is_encoded =
      object.callee().name_in("_codecs") == "encode" && object.arguments()[1].text() == "latin1";
  if (!is_encoded && !object.is(Pickle::Kind::bytes)) return std::nullopt;
  std::string_view rest = (is_encoded ? object.arguments()[0] : object).text();
  auto const take = [&]() -> std::uint64_t {
    auto const byte = static_cast<unsigned char>(rest.front());
    rest.remove_prefix(1);
    return byte;
  };
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < bytes; ++i) {
    if (rest.empty()) return std::nullopt;
    std::uint64_t byte = take();
    if (is_encoded && byte >= 0x80) {
      if ((byte != 0xc2 && byte != 0xc3) || rest.empty()) return std::nullopt;
      byte = ((byte & 3) << 6) | (take() & 0x3f);
    }
    bits |= byte << (8 * i);
  }
  return rest.empty() ? std::optional{bits} : std::nullopt;
}

/// The value of a little-endian bool, integer or float of up to 64 bits, from NumPy 1 or 2.
inline std::optional<NumPyScalar> numpy_scalar(Pickled object) {
  if (object.callee().name_in("numpy.core.multiarray") != "scalar" &&
      object.callee().name_in("numpy._core.multiarray") != "scalar")
    return std::nullopt;
  Pickled const dtype = object.arguments()[0];
  std::string_view const code = dtype.arguments()[0].text();  // such as "f8"
  std::string_view const order = dtype.state()[1].text();
  if (dtype.callee().name_in("numpy") != "dtype" || (order != "<" && order != "|") ||
      code.size() != 2 || std::string_view{"1248"}.find(code[1]) == std::string_view::npos)
    return std::nullopt;
  auto const bytes = static_cast<std::size_t>(code[1] - '0');
  std::optional<std::uint64_t> const bits = bits_in(object.arguments()[1], bytes);
  if (!bits) return std::nullopt;
  if (code == "b1") return *bits != 0;
  if (code[0] == 'u') return *bits;
  if (code[0] == 'i') return sign_extended(*bits, bytes);
  if (code == "f2")
    return double{static_cast<float>(std::bit_cast<fp16>(static_cast<std::uint16_t>(*bits)))};
  if (code == "f4") return double{std::bit_cast<float>(static_cast<std::uint32_t>(*bits))};
  if (code == "f8") return std::bit_cast<double>(*bits);
  return std::nullopt;
}

}  // namespace shardlib::detail
