#include <shardlib/core/dtype.hpp>

#include <bit>
#include <cmath>
#include <limits>

#include "support/checks.hpp"

namespace {

/// The value of a 16-bit float's bits, from the definition.
double decode(unsigned bits, int fraction_bits) {
  int const bias = (1 << (14 - fraction_bits)) - 1;
  auto const exponent = static_cast<int>((bits & 0x7fffU) >> fraction_bits);
  unsigned const fraction = bits & ((1U << fraction_bits) - 1);
  double const magnitude =
      exponent == 0 ? std::ldexp(fraction, 1 - bias - fraction_bits)
                    : std::ldexp(fraction + (1U << fraction_bits), exponent - bias - fraction_bits);
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

/// Every finite value, and the floats at and beside every halfway point.
template <class Half>
void check_every_value(int fraction_bits, unsigned infinity) {
  int wrong = 0;
  for (unsigned const sign : {0U, 0x8000U}) {
    for (unsigned bits = sign; bits < (sign | infinity); ++bits) {
      auto const value = static_cast<float>(decode(bits, fraction_bits));
      auto const halfway =
          static_cast<float>((decode(bits, fraction_bits) + decode(bits + 1, fraction_bits)) / 2);
      auto const halfway_bits = std::bit_cast<std::uint32_t>(halfway);
      float const widened = std::bit_cast<Half>(static_cast<std::uint16_t>(bits));
      wrong += std::bit_cast<std::uint32_t>(widened) != std::bit_cast<std::uint32_t>(value);
      wrong += Half{value}.bits != bits;
      wrong += Half{std::bit_cast<float>(halfway_bits - 1)}.bits != bits;
      wrong += Half{halfway}.bits != bits + bits % 2;
      wrong += Half{std::bit_cast<float>(halfway_bits + 1)}.bits != bits + 1;
    }
  }
  CHECK(wrong == 0);
  CHECK(Half{std::numeric_limits<float>::infinity()}.bits == infinity);
  CHECK(Half{-std::numeric_limits<float>::max()}.bits == (0x8000U | infinity));
  for (std::uint32_t const nan : {0x7f800001U, 0x7fc00000U, 0x7fffffffU, 0xffffffffU}) {
    CHECK(std::isnan(static_cast<float>(Half{std::bit_cast<float>(nan)})));
  }
}

}  // namespace

TEST_CASE("bf16 rounds to nearest, ties to even") { check_every_value<sl::bf16>(7, 0x7f80); }
TEST_CASE("fp16 rounds to nearest, ties to even") { check_every_value<sl::fp16>(10, 0x7c00); }

TEST_CASE("dtypes have PyTorch's names and sizes") {
  static_assert(sl::dtype_of<std::int8_t> == sl::DType::int8);
  static_assert(sl::dtype_of<std::uint16_t const> == sl::DType::uint16);
  static_assert(sl::dtype_of<int> == sl::DType::int32);
  static_assert(sl::dtype_of<unsigned long long> == sl::DType::uint64);
  static_assert(!sl::Element<void*>);
  CHECK(to_string(sl::dtype_of<bool>) == "bool");
  CHECK(sl::size_of(sl::parse_dtype("bfloat16")) == 2);
  test::check_throws<sl::UsageError>([] { sl::parse_dtype("fp\x1b"); }, {"'fp\\x1b'", "float16"});
}
