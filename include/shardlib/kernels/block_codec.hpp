#pragma once

#include <shardlib/core/fp8.hpp>
#include <shardlib/core/pack.hpp>

#include <array>
#include <cstdint>
#include <string_view>

namespace shardlib {

/// How each 64 elements travel: as codes, and one float scale that fits the largest of them. A
/// value is its code times the scale. A block with a value that is not finite arrives as NaNs.
enum class BlockCodec : std::uint8_t {
  /// In their own dtype.
  none,
  /// From -127 to 127.
  int8,
  /// E4M3, as tensor cores take it, from -240 to 240.
  fp8,
  /// From -7 to 7. The earlier element of a byte is in its low half.
  int4,
};

/// The enumerator's name.
constexpr std::string_view to_string(BlockCodec codec) {
  constexpr std::array names{"none", "int8", "fp8", "int4"};
  return names.at(static_cast<std::size_t>(codec));
}

namespace detail {

/// Encoded runs that follow each other. Each has the codes of `length` elements, a multiple of 64,
/// and then their scales.
struct CodedRuns {
  std::byte* data;
  Index length;
  BlockCodec codec;

  [[nodiscard]] SHARDLIB_INLINE Index code_bytes() const {
    return codec == BlockCodec::int4 ? length / 2 : length;
  }
  [[nodiscard]] SHARDLIB_INLINE Index run_bytes() const {
    return code_bytes() + round_up<Index>(length / block_size * 4, access_bytes);
  }
  [[nodiscard]] SHARDLIB_INLINE std::uint8_t* codes(Index run) const {
    return reinterpret_cast<std::uint8_t*>(data + run * run_bytes());
  }
  [[nodiscard]] SHARDLIB_INLINE float* scales(Index run) const {
    return reinterpret_cast<float*>(codes(run) + code_bytes());
  }

  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE Pack decoded(Index run, Index i) const {
    std::uint8_t const* const from = codes(run);
    alignas(access_bytes) float values[Pack::width];
    if (codec == BlockCodec::int8) {
      for (int j = 0; j < Pack::width; ++j) values[j] = static_cast<std::int8_t>(from[i + j]);
    } else if (codec == BlockCodec::fp8) {
      SHARDLIB_NO_UNROLL
      for (int j = 0; j < Pack::width; ++j) values[j] = from_fp8(from[i + j]) * fp8_to_e4m3;
    } else {
      for (int j = 0; j < Pack::width; ++j) {
        int const half = from[(i + j) >> 1] >> 4 * ((i + j) & 1) & 15;
        values[j] = static_cast<float>((half ^ 8) - 8);
      }
    }
    return Pack::load(values, 0) * scales(run)[i / block_size];
  }
};

/// Encodes block i of `from`.
struct EncodeBlock {
  FloatArray from;
  CodedRuns to;

  SHARDLIB_HOST_DEVICE void operator()(Index block) const {
    Index const run = block * block_size / to.length;
    Index const first = block * block_size % to.length;
    auto const value = [&](Index j) { return ScalarPack::load(from, block * block_size + j); };
    ScalarPack peak{0x1p-100F};  // keeps the scale of a block of zeros a normal number
    for (Index j = 0; j < block_size; ++j) peak = peak.larger_magnitude(value(j));

    bool const is_sound = is_finite(peak.sum());
    float const top = to.codec == BlockCodec::int8   ? 127.F
                      : to.codec == BlockCodec::int4 ? 7.F
                                                     : 240.F;
    float const factor = ieee::divide(top, peak.sum());
    to.scales(run)[first / block_size] =
        is_sound ? ieee::divide(peak.sum(), top) : bit_cast<float>(0x7fc00000U);
    std::uint8_t* const codes = to.codes(run);
    std::uint32_t previous = 0;
    for (Index j = 0; j < block_size; ++j) {
      float const scaled = is_sound ? (value(j) * factor).sum() : 0;
      // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
      auto const nearest = bit_cast<std::uint32_t>(ieee::add(scaled, 0x1.8p23F));
      if (to.codec == BlockCodec::fp8) codes[first + j] = to_fp8(scaled / fp8_to_e4m3);
      if (to.codec == BlockCodec::int8) codes[first + j] = static_cast<std::uint8_t>(nearest);
      if (to.codec == BlockCodec::int4 && j % 2 == 1) {
        codes[(first + j) / 2] = static_cast<std::uint8_t>((previous & 15) | nearest << 4);
      }
      previous = nearest;
    }
  }
};

/// Decodes the slices of `rows * columns` ranks into rank order. The runs lie column by column.
struct DecodeSlices {
  CodedRuns from;
  Index rows;
  Index columns;
  FloatArray to;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(to.data); }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    Index const rank = i / from.length;
    from.decoded<Pack>(rank % columns * rows + rank / columns, i - rank * from.length).store(to, i);
  }
};

/// `FoldSum`, for contributions that are encoded.
struct FoldDecoded {
  CodedRuns from;
  int count;
  float* out;
  float const* weights;
  bool accumulate;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(out); }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    Pack sum = accumulate ? Pack::load(out, i) : Pack{0};
    for (int rank = 0; rank < count; ++rank) {
      float const weight = weights == nullptr ? 1 : weights[rank];
      if (weight != 0) sum = sum + from.decoded<Pack>(rank, i) * weight;
    }
    sum.store(out, i);
  }
};

}  // namespace detail
}  // namespace shardlib
