#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/core/fp8.hpp>
#include <shardlib/core/pack.hpp>

#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>

namespace shardlib {

/// How the rows of embedding tables travel. Finite values saturate. A value that is not finite
/// arrives as one that is not, so an overflow is still seen.
///
/// Its `fp8` and `int8` are not the encodings that `BlockCodec` calls so, in which dense weights
/// travel: this `fp8` has another bias and no scale for each block, and this `int8` has an offset.
enum class Wire : std::uint8_t {
  fp32,
  fp16,
  bf16,
  /// 4 exponent bits and 3 mantissa bits, with a bias of 15. Its largest value is 0.9375.
  fp8,
  /// The same, with a scale for each row that fits its largest value.
  fp8_rowwise,
  /// 256 even steps from the least to the greatest of each 32 values.
  int8,
};

namespace detail {

/// The wire formats in their order, as a plan's file spells them.
inline constexpr std::array<std::string_view, 6> wire_names{"fp32", "fp16",        "bf16",
                                                            "fp8",  "fp8_rowwise", "int8"};

}  // namespace detail

/// The enumerator's name.
constexpr std::string_view to_string(Wire wire) {
  return detail::wire_names.at(static_cast<std::size_t>(wire));
}

/// How rows are encoded for their journey. Sender and receiver must use equal codecs.
struct RowCodec {
  Wire wire = Wire::fp32;  ///< The default loses nothing.
  /// For fp16, bf16 and fp8: values are multiplied by it before they travel, and divided after.
  float scale = 1;

  /// Compares the scale even where the wire ignores it.
  friend bool operator==(RowCodec const&, RowCodec const&) = default;
};

namespace detail {

SHARDLIB_INLINE Index encoded_row_bytes(RowCodec codec, Index width) {
  if (codec.wire == Wire::fp32) return 4 * width;
  if (codec.wire == Wire::fp16 || codec.wire == Wire::bf16) return 2 * width;
  if (codec.wire == Wire::int8) return width + 8 * ceil_div(width, Index{32});
  return codec.wire == Wire::fp8 ? width : width + 4;
}

/// Encodes or decodes row i. Encoded rows follow each other with no padding.
struct CodeRows {
  RowCodec codec;
  bool encodes;
  float* values;
  std::uint8_t* bytes;
  Index width;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    float* const row = values + i * width;
    std::uint8_t* const coded = bytes + i * encoded_row_bytes(codec, width);
    if (codec.wire == Wire::fp16) return halves<fp16>(row, coded, 65504);
    if (codec.wire == Wire::bf16) return halves<bf16>(row, coded, 0x1.fep127F);
    if (codec.wire != Wire::int8 && encodes) return encode_fp8(row, coded);
    if (codec.wire != Wire::int8) return decode_fp8(row, coded);
    for (Index first = 0; first < width; first += 32) {
      Index const count = width - first < 32 ? width - first : 32;
      std::uint8_t* const group = coded + first / 32 * 40;
      if (encodes) {
        encode_int8(row + first, group, count);
      } else {
        decode_int8(row + first, group, count);
      }
    }
  }

 private:
  /// A scale follows one-byte codes, and so may have any alignment.
  SHARDLIB_INLINE static void put(std::uint8_t* to, float value) {
    __builtin_memcpy(to, &value, sizeof(value));
  }
  SHARDLIB_INLINE static float get(std::uint8_t const* from) {
    float value = 0;
    __builtin_memcpy(&value, from, sizeof(value));
    return value;
  }

  /// The value times the scale, within the limit. Saturating first keeps the product finite.
  SHARDLIB_INLINE static float scaled(float value, float scale, float limit) {
    return saturated(ieee::multiply(saturated(value, ieee::divide(limit, scale)), scale), limit);
  }

  template <class Half>
  SHARDLIB_INLINE void halves(float* row, std::uint8_t* coded, float limit) const {
    auto* const narrow = reinterpret_cast<Half*>(coded);
    for (Index j = 0; j < width && encodes; ++j)
      narrow[j] = Half{scaled(row[j], codec.scale, limit)};
    for (Index j = 0; j < width && !encodes; ++j) row[j] = ieee::divide(narrow[j], codec.scale);
  }

  SHARDLIB_INLINE void encode_fp8(float const* row, std::uint8_t* coded) const {
    if (codec.wire == Wire::fp8) {
      for (Index j = 0; j < width; ++j) coded[j] = to_fp8(scaled(row[j], codec.scale, largest_fp8));
      return;
    }
    ScalarPack peak{0x1p-100F};
    for (Index j = 0; j < width; ++j) peak = peak.larger_magnitude(row[j]);
    put(coded + width, peak.sum());
    for (Index j = 0; j < width; ++j)
      coded[j] = to_fp8((ScalarPack{row[j]} / peak * largest_fp8).sum());
  }

  SHARDLIB_INLINE void decode_fp8(float* row, std::uint8_t const* coded) const {
    bool const is_plain = codec.wire == Wire::fp8;
    float const peak = is_plain ? 1 : get(coded + width);
    for (Index j = 0; j < width; ++j) {
      row[j] =
          (ScalarPack{from_fp8(coded[j])} / (is_plain ? codec.scale : largest_fp8) * peak).sum();
    }
  }

  SHARDLIB_INLINE static void encode_int8(float const* group, std::uint8_t* coded, Index count) {
    float low = group[0];
    float high = group[0];
    bool are_finite = true;
    for (Index j = 0; j < count; ++j) {
      low = group[j] < low ? group[j] : low;
      high = group[j] > high ? group[j] : high;
      are_finite = are_finite && is_finite(group[j]);
    }
    float const range = ieee::subtract(high, low);
    are_finite = are_finite && is_finite(range);
    // No epsilon is added to the range, because that would flatten small gradients.
    for (Index j = 0; j < count; ++j) {
      bool const is_flat = !are_finite || range == 0;
      coded[j] = is_flat ? 0
                         : static_cast<std::uint8_t>(
                               ((ScalarPack{group[j]} - low) / range * 255 + 0.5F).sum());
    }
    put(coded + count, are_finite ? ieee::divide(range, 255) : bit_cast<float>(0x7fc00000U));
    put(coded + count + 4, low);
  }

  SHARDLIB_INLINE static void decode_int8(float* group, std::uint8_t const* coded, Index count) {
    ScalarPack const step{get(coded + count)};
    for (Index j = 0; j < count; ++j)
      group[j] = (step * static_cast<float>(coded[j]) + get(coded + count + 4)).sum();
  }
};

}  // namespace detail
}  // namespace shardlib
