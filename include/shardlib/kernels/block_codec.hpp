#pragma once

#include <shardlib/core/fp8.hpp>
#include <shardlib/core/lane_group.hpp>

#include <array>
#include <cstdint>
#include <string_view>

namespace shardlib {

/// How each 64 elements travel: as codes, and one float scale that fits the largest of them. A
/// value is its code times the scale. A block with a value that is not finite arrives as NaNs.
/// Its `int8` and `fp8` are not the encodings that `Wire` calls so, in which tables' rows travel.
enum class BlockCodec : std::uint8_t {
  /// Elements travel in their own dtype.
  none,
  /// Codes from -127 to 127.
  int8,
  /// E4M3, as tensor cores take it, from -240 to 240.
  fp8,
  /// Codes from -7 to 7. The earlier element of a byte is in its low half.
  int4,
};

/// The enumerator's name.
constexpr std::string_view to_string(BlockCodec codec) {
  constexpr std::array names{"none", "int8", "fp8", "int4"};
  return names.at(static_cast<std::size_t>(codec));
}

/// Where the codes of some whole blocks are, and the scale of each block.
struct BlockCodes {
  BlockCodec codec = BlockCodec::none;  ///< With `none`, the pointers mean nothing.
  std::uint8_t* codes = nullptr;        ///< Aligned to 16 bytes.
  float* scales = nullptr;              ///< One for each 64 elements.
};

namespace detail {

SHARDLIB_INLINE Index code_bytes(BlockCodec codec, Index count) {
  return codec == BlockCodec::int4 ? count / 2 : count;
}

/// The codes that follow those of the first `count` elements, a multiple of 64.
SHARDLIB_INLINE BlockCodes advance(BlockCodes const& from, Index count) {
  return {from.codec, from.codes + code_bytes(from.codec, count), from.scales + count / block_size};
}

/// Stores `code(0)`, `code(1)` and so on. A lane's few go in one access, to which `to` is aligned.
template <int Bytes, class Code>
SHARDLIB_INLINE void store_codes(std::uint8_t* to, Code const& code) {
  if constexpr (Bytes > lane_width) {
    for (int i = 0; i < Bytes; ++i) to[i] = static_cast<std::uint8_t>(code(i));
  } else {
    std::uint32_t word = 0;
    for (int i = 0; i < Bytes; ++i) word |= (code(i) & 255U) << i * 8;
    *reinterpret_cast<RawBytes<Bytes>*>(to) = {static_cast<typename RawBytes<Bytes>::Word>(word)};
  }
}

/// Calls `use(i, code)` for each byte, and loads them as `store_codes` stores them.
template <int Bytes, class Use>
SHARDLIB_INLINE void load_codes(std::uint8_t const* from, Use const& use) {
  if constexpr (Bytes > access_bytes || Bytes < 2) {
    for (int i = 0; i < Bytes; ++i) use(i, from[i]);
  } else {
    auto const raw = *reinterpret_cast<RawBytes<Bytes> const*>(from);
    for (int i = 0; i < Bytes; ++i)
      use(i, static_cast<std::uint8_t>(raw.words[i / 4] >> i % 4 * 8));
  }
}

/// Encodes `Count` elements from `first` on, which `factor` brings into the codes' range.
template <class Pack, int Count>
SHARDLIB_INLINE void encode_elements(FloatArray from, Index first, Pack const& factor,
                                     BlockCodec codec, std::uint8_t* codes) {
  bool const is_fp8 = codec == BlockCodec::fp8;
  alignas(access_bytes) float scaled[Count];
  alignas(access_bytes) float biased[Count];
  for (int i = 0; i < Count; i += Pack::width) {
    Pack const value = Pack::load(from, first + i) * factor;
    value.store(scaled, i);
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    (is_fp8 ? value.larger_magnitude(0) + fp8_subnormal_bias : value + 0x1.8p23F).store(biased, i);
  }
  auto const nearest = [&](int i) { return bit_cast<std::uint32_t>(biased[i]); };
  if (is_fp8) {
    store_codes<Count>(codes, [&](int i) { return fp8_code(scaled[i], biased[i]); });
  } else if (codec == BlockCodec::int8) {
    store_codes<Count>(codes, nearest);
  } else {
    store_codes<Count / 2>(codes,
                           [&](int i) { return (nearest(2 * i) & 15) | nearest(2 * i + 1) << 4; });
  }
}

/// Encodes the block of `from` that starts at `first` into the start of `to`.
template <class Pack>
SHARDLIB_INLINE void encode_block(FloatArray from, Index first, BlockCodes const& to) {
  // A CPU's compiler vectorises the loops over codes best when they span a whole block.
  constexpr int count = is_gpu_pack<Pack> ? lane_width : block_size;
  // The floor keeps the scale of a block of zeros a normal number.
  float const peak = fold_columns<Pack>(ArrayTerms{from}, {first, first + block_size}, 0x1p-100F,
                                        LargerMagnitude{});
  bool const is_fp8 = to.codec == BlockCodec::fp8;
  float const top = is_fp8 ? 240.F : to.codec == BlockCodec::int8 ? 127.F : 7.F;
  float const scale = is_finite(peak) ? ieee::divide(peak, top) : bit_cast<float>(0x7fc00000U);
  once<Pack>([&] { *to.scales = scale; });
  ThreadsOf<Pack>::each_lane([&](int lane) SHARDLIB_INLINE_LAMBDA {
    Index const own = Index{lane} * count;
    std::uint8_t* const codes = to.codes + code_bytes(to.codec, own);
    if (is_finite(peak)) {
      Pack const factor = ieee::divide(top, peak) * (is_fp8 ? 1 / fp8_to_e4m3 : 1);
      return encode_elements<Pack, count>(from, first + own, factor, to.codec, codes);
    }
    SHARDLIB_NO_UNROLL
    for (Index i = 0; i < code_bytes(to.codec, count); ++i) codes[i] = 0;
  });
}

/// Writes the values of `Count` codes, from element `first` on, without their scale.
template <int Count>
SHARDLIB_INLINE void widen_codes(BlockCodes const& from, Index first, float* values) {
  std::uint8_t const* const codes = from.codes + code_bytes(from.codec, first);
  auto const of_half = [](int bits) { return static_cast<float>(((bits & 15) ^ 8) - 8); };
  if (from.codec == BlockCodec::int8) {
    load_codes<Count>(
        codes, [&](int i, std::uint8_t code) { values[i] = static_cast<std::int8_t>(code); });
  } else if (from.codec == BlockCodec::fp8) {
    load_codes<Count>(
        codes, [&](int i, std::uint8_t code) { values[i] = from_finite_fp8(code) * fp8_to_e4m3; });
  } else if constexpr (Count == 1) {
    values[0] = of_half(codes[0] >> 4 * (first & 1));
  } else {
    load_codes<Count / 2>(codes, [&](int i, std::uint8_t code) {
      values[2 * i] = of_half(code);
      values[2 * i + 1] = of_half(code >> 4);
    });
  }
}

/// Encoded runs that follow each other. Each has the codes of `length` elements, a multiple of 64,
/// and then their scales.
struct CodedRuns {
  std::byte* data;
  Index length;
  BlockCodec codec;

  [[nodiscard]] SHARDLIB_INLINE Index run_bytes() const {
    return code_bytes(codec, length) + round_up<Index>(length / block_size * 4, access_bytes);
  }
  SHARDLIB_INLINE BlockCodes operator[](Index run) const {
    auto* const codes = reinterpret_cast<std::uint8_t*>(data + run * run_bytes());
    return {codec, codes, reinterpret_cast<float*>(codes + code_bytes(codec, length))};
  }
};

/// A row formula that encodes one block of `from` as each row. With no codec it does nothing.
struct EncodeBlocks {
  FloatArray from;
  BlockCodes to;
  /// If set, `to` is the first of the runs of a `CodedRuns`, which have this length.
  Index run_length = 0;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(from.data); }

  template <class Pack>
  SHARDLIB_INLINE void row(Index block) const {
    if (to.codec == BlockCodec::none) return;
    Index const first = block * block_size;
    Index const run = run_length == 0 ? 0 : first / run_length;
    BlockCodes const own =
        run == 0 ? to
                 : CodedRuns{reinterpret_cast<std::byte*>(to.codes), run_length, to.codec}[run];
    encode_block<Pack>(from, first, advance(own, first - run * run_length));
  }
};

/// Makes a formula for `for_each_pack` of one that has `apply_to<Pack, Count>(first)`. Its arrays
/// are whole blocks, so a CPU takes a block at a time.
template <class Formula>
struct BlockWise {  // NOLINT(bugprone-crtp-constructor-accessibility): formulas are aggregates
  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    static_cast<Formula const&>(*this).template apply_to<Pack, Pack::width>(i);
  }

  [[nodiscard]] static bool is_usual() { return true; }

  template <class Pack>
  __attribute__((always_inline)) void apply_usual(Index begin, Index end) const {
    for (Index i = begin; i < end; i += block_size)
      static_cast<Formula const&>(*this).template apply_to<Pack, block_size>(i);
  }
};

/// Decodes the slices of `rows * columns` ranks into rank order. The runs lie column by column.
struct DecodeSlices : BlockWise<DecodeSlices> {
  CodedRuns from;
  Index rows;
  Index columns;
  FloatArray to;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(to.data); }
  [[nodiscard]] SHARDLIB_INLINE bool is_16_bit() const { return to.is_16_bit(); }

  template <class Pack, int Count>
  SHARDLIB_INLINE void apply_to(Index first) const {
    Index const rank = first / from.length;
    Index const at = first - rank * from.length;
    BlockCodes const run = from[rank % columns * rows + rank / columns];
    alignas(access_bytes) float values[Count];
    widen_codes<Count>(run, at, values);
    Pack const scale = run.scales[at / block_size];
    for (int i = 0; i < Count; i += Pack::width)
      (Pack::load(values, i) * scale).store(to, first + i);
  }
};

/// `FoldSum`, for contributions that are encoded.
struct FoldDecoded : BlockWise<FoldDecoded> {
  CodedRuns from;
  int count;
  float* out;
  float const* weights;
  bool accumulate;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(out); }

  template <class Pack, int Count>
  SHARDLIB_INLINE void apply_to(Index first) const {
    constexpr int packs = Count / Pack::width;
    Pack sums[packs];
    for (int i = 0; i < packs; ++i)
      sums[i] = accumulate ? Pack::load(out, first + i * Pack::width) : Pack{0};
    SHARDLIB_NO_UNROLL
    for (int rank = 0; rank < count; ++rank) {
      float const weight = weights == nullptr ? 1 : weights[rank];
      if (weight == 0) continue;
      alignas(access_bytes) float values[Count];
      widen_codes<Count>(from[rank], first, values);
      Pack const scale = from[rank].scales[first / block_size];
      for (int i = 0; i < packs; ++i)
        sums[i] = sums[i] + Pack::load(values, i * Pack::width) * scale * weight;
    }
    for (int i = 0; i < packs; ++i) sums[i].store(out, first + i * Pack::width);
  }
};

}  // namespace detail
}  // namespace shardlib
