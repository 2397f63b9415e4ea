#pragma once

#include <shardlib/core/fp4.hpp>
#include <shardlib/kernels/block_codec.hpp>
#include <shardlib/kernels/row_codec.hpp>

// The kernel of the wire formats. Each format is a pair of element formulas over one row.

namespace shardlib::detail {

/// Encoded rows have no padding, so only a GPU's whole packs know that their codes are aligned.
template <class Pack>
inline constexpr bool has_aligned_codes = is_gpu_pack<Pack> && Pack::width > 1;

template <class Pack, int Bytes, class Code>
SHARDLIB_INLINE void store_row_codes(std::uint8_t* to, Code const& code) {
  if constexpr (has_aligned_codes<Pack>) {
    store_codes<Bytes>(to, code);
  } else {
    std::uint8_t codes[Bytes];
    for (int k = 0; k < Bytes; ++k) codes[k] = static_cast<std::uint8_t>(code(k));
    __builtin_memcpy(to, codes, Bytes);
  }
}

template <class Pack, int Bytes, class Use>
SHARDLIB_INLINE void load_row_codes(std::uint8_t const* from, Use const& use) {
  if constexpr (has_aligned_codes<Pack>) {
    load_codes<Bytes>(from, use);
  } else {
    for (int k = 0; k < Bytes; ++k) use(k, from[k]);
  }
}

template <class Pack>
SHARDLIB_INLINE void store_row_scale(std::uint8_t* to, float scale) {
  if constexpr (has_aligned_codes<Pack>) {
    ScalarPack{scale}.store<DType::float32>(to, 0);
  } else {
    __builtin_memcpy(to, &scale, sizeof(scale));
  }
}

template <class Pack>
SHARDLIB_INLINE float load_row_scale(std::uint8_t const* from) {
  float scale = 0;
  if constexpr (has_aligned_codes<Pack>) {
    scale = ScalarPack::load<DType::float32>(from, 0).sum();
  } else {
    __builtin_memcpy(&scale, from, sizeof(scale));
  }
  return scale;
}

/// A pack's elements, for loops that the compiler vectorises.
template <class Pack>
struct Unpacked {
  Unpacked() = default;
  SHARDLIB_INLINE explicit Unpacked(Pack const& pack) { pack.store(at, 0); }

  [[nodiscard]] SHARDLIB_INLINE Pack pack() const { return Pack::load(at, 0); }

  alignas(access_bytes) float at[Pack::width];
};

/// Multiplies by `scale`, and keeps finite values within `limit`.
struct SaturatingScale {
  float scale;
  float limit;
  /// Saturating first keeps the product finite.
  float limit_before = ieee::divide(limit, scale);

  template <class Pack>
  SHARDLIB_INLINE Pack operator()(Pack const& value) const {
    Pack const product = value.max(-limit_before).min(limit_before) * scale;
    return product.max(-limit).min(limit).unless_same(value,
                                                      value.template with_bits<FillExponent>());
  }

 private:
  /// This changes the bits of finite values, and of no others.
  struct FillExponent {
    template <class Words>
    SHARDLIB_INLINE static void edit(Words& bits) {
      bits |= 0x7f800000U;
    }
  };
};

/// Where a row is, and its codes.
struct CodedRow {
  float* values;
  std::uint8_t* codes;
};

struct EncodeHalves : CodedRow {
  DType dtype;
  SaturatingScale scaled;

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    Pack const value = scaled(Pack::load(values, i));
    if (dtype == DType::float16) return value.template store<DType::float16>(codes, i);
    value.template store<DType::bfloat16>(codes, i);
  }
};

struct DecodeHalves : CodedRow {
  DType dtype;
  float scale;

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    Pack const value = dtype == DType::float16 ? Pack::template load<DType::float16>(codes, i)
                                               : Pack::template load<DType::bfloat16>(codes, i);
    (value / scale).store(values, i);
  }
};

struct EncodeFp8 : CodedRow {
  bool is_rowwise;
  float peak;
  SaturatingScale scaled;

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    Pack value = Pack::load(values, i);
    value = is_rowwise ? value / peak * largest_fp8 : scaled(value);
    Unpacked const plain{value};
    Unpacked const biased{value.abs() + fp8_subnormal_bias};
    std::uint32_t words[Pack::width];
    for (int k = 0; k < Pack::width; ++k)
      words[k] =
          fp8_code(plain.at[k], biased.at[k]) | (is_finite(plain.at[k]) ? 0 : fp8_not_finite);
    store_row_codes<Pack, Pack::width>(codes + i, [&](int k) { return words[k]; });
  }
};

struct DecodeFp8 : CodedRow {
  float scale;
  float peak;

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    std::uint32_t words[Pack::width];
    load_row_codes<Pack, Pack::width>(codes + i,
                                      [&](int k, std::uint8_t code) { words[k] = code; });
    Unpacked<Pack> plain;
    for (int k = 0; k < Pack::width; ++k) plain.at[k] = from_fp8(words[k]);
    (plain.pack() / scale * peak).store(values, i);
  }
};

struct EncodeInt8 : CodedRow {
  float low;
  /// No epsilon is added to it, because that would flatten small gradients.
  float range;

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    bool const is_flat = !is_finite(range) || range == 0;
    Unpacked const steps{is_flat ? Pack{0} : (Pack::load(values, i) - low) / range * 255 + 0.5F};
    store_row_codes<Pack, Pack::width>(codes + i,
                                       [&](int k) { return static_cast<int>(steps.at[k]); });
  }
};

struct DecodeInt8 : CodedRow {
  float low;
  float step;

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    Unpacked<Pack> steps;
    load_row_codes<Pack, Pack::width>(codes + i,
                                      [&](int k, std::uint8_t code) { steps.at[k] = code; });
    (steps.pack() * step + low).store(values, i);
  }
};

/// The earlier element of a byte is in its low half.
struct EncodeFp4 : CodedRow {
  float scale;
  Index width;

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    if constexpr (Pack::width > 1) {
      Unpacked const scaled{Pack::load(values, i) / scale};
      std::uint32_t halves[Pack::width];
      for (int k = 0; k < Pack::width; ++k) halves[k] = to_fp4(scaled.at[k]);
      store_row_codes<Pack, Pack::width / 2>(
          codes + i / 2, [&](int k) { return halves[2 * k] | halves[2 * k + 1] << 4; });
    } else if (i % 2 == 0) {  // A byte has one writer.
      float const next = i + 1 < width ? values[i + 1] : 0;
      codes[i / 2] = static_cast<std::uint8_t>(to_fp4(ieee::divide(values[i], scale)) |
                                               to_fp4(ieee::divide(next, scale)) << 4);
    }
  }
};

struct DecodeFp4 : CodedRow {
  float scale;

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    std::uint32_t halves[Pack::width];
    if constexpr (Pack::width > 1) {
      load_row_codes<Pack, Pack::width / 2>(codes + i / 2, [&](int k, std::uint32_t byte) {
        halves[2 * k] = byte & 15U;
        halves[2 * k + 1] = byte >> 4;
      });
    } else {
      halves[0] = codes[i / 2] >> i % 2 * 4 & 15U;
    }
    Unpacked<Pack> plain;
    for (int k = 0; k < Pack::width; ++k) plain.at[k] = from_fp4(halves[k]);
    (plain.pack() * scale).store(values, i);
  }
};

/// An array's elements with their signs flipped. Unlike a product with -1, that flips a NaN's too.
struct FlippedTerms {
  float const* values;

  template <class Words>
  SHARDLIB_INLINE static void edit(Words& bits) {
    bits ^= 0x80000000U;
  }

  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE Pack term(Index i) const {
    return Pack::load(values, i).template with_bits<FlippedTerms>();
  }
};

/// A row formula that encodes or decodes rows. Their `encoded_row_bytes` hold the codes of all, and
/// then the scales of all, so that a warp's codes have no gaps. The wire is not fp32, and `bytes`
/// is aligned to 16.
struct CodeRows {
  RowCodec codec;
  bool encodes;
  float* values;
  std::uint8_t* bytes;
  Index rows;
  Index width;

  /// What to launch it over. Each group that has scales of its own is a row of the formula.
  [[nodiscard]] Index count() const { return rows * ceil_div(width, row_width()); }
  [[nodiscard]] Index row_width() const {
    return has_groups() && width > wire_group ? wire_group : width;
  }

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return are_aligned(values) && width % lane_width == 0;
  }

  template <class Pack>
  SHARDLIB_INLINE void row(Index i) const {
    Index const groups = has_groups() ? ceil_div(width, wire_group) : 1;
    Index const number = groups == 1 ? i : i / groups;
    Index const code_bytes = row_code_bytes(codec.wire, width);
    CodedRow const own{values + number * width, bytes + number * code_bytes};
    std::uint8_t* const scales = bytes + rows * code_bytes + i * wire_scale_bytes(codec.wire);

    Index const first = (i - number * groups) * wire_group;
    Range const group{first, first + wire_group < width ? first + wire_group : width};
    if (codec.wire == Wire::int8) return code_int8<Pack>(own, group, scales);
    if (codec.wire == Wire::mx4) return code_mx4<Pack>(own, group, scales);
    if (codec.wire == Wire::fp16 || codec.wire == Wire::bf16) return code_halves<Pack>(own);
    code_fp8<Pack>(own, scales);
  }

 private:
  [[nodiscard]] SHARDLIB_INLINE bool has_groups() const { return has_wire_groups(codec.wire); }

  template <class Pack>
  SHARDLIB_INLINE void code_halves(CodedRow row) const {
    DType const dtype = codec.wire == Wire::fp16 ? DType::float16 : DType::bfloat16;
    if (!encodes) return apply_to<Pack>({0, width}, DecodeHalves{row, dtype, codec.scale});
    float const limit = dtype == DType::float16 ? 65504 : 0x1.fep127F;
    apply_to<Pack>({0, width}, EncodeHalves{row, dtype, {codec.scale, limit}});
  }

  template <class Pack>
  SHARDLIB_INLINE void code_fp8(CodedRow row, std::uint8_t* scale) const {
    bool const is_rowwise = codec.wire == Wire::fp8_rowwise;
    float peak = 1;
    if (!encodes) {
      if (is_rowwise) peak = load_row_scale<Pack>(scale);
      return apply_to<Pack>({0, width},
                            DecodeFp8{row, is_rowwise ? largest_fp8 : codec.scale, peak});
    }
    if (is_rowwise) {
      // The floor keeps a row of zeros from dividing by zero.
      peak = fold_columns<Pack>(ArrayTerms{{row.values}}, {0, width}, 0x1p-100F, LargerMagnitude{});
      once<Pack>([&] { store_row_scale<Pack>(scale, peak); });
    }
    apply_to<Pack>({0, width}, EncodeFp8{row, is_rowwise, peak, {codec.scale, largest_fp8}});
  }

  template <class Pack>
  SHARDLIB_INLINE void code_int8(CodedRow row, Range group, std::uint8_t* scales) const {
    if (!encodes) {
      return apply_to<Pack>(
          group, DecodeInt8{row, load_row_scale<Pack>(scales), load_row_scale<Pack>(scales + 4)});
    }
    // A NaN of either sign wins one of these.
    constexpr float lowest = -0x1.fffffep127F;
    float const high = fold_columns<Pack>(ArrayTerms{{row.values}}, group, lowest, Larger{});
    float const low = -fold_columns<Pack>(FlippedTerms{row.values}, group, lowest, Larger{});
    float const range = ieee::subtract(high, low);
    once<Pack>([&] {
      store_row_scale<Pack>(scales, low);
      store_row_scale<Pack>(scales + 4, ieee::divide(range, 255));
    });
    apply_to<Pack>(group, EncodeInt8{row, low, range});
  }

  template <class Pack>
  SHARDLIB_INLINE void code_mx4(CodedRow row, Range group, std::uint8_t* scale) const {
    if (!encodes) return apply_to<Pack>(group, DecodeFp4{row, mx4_scale(*scale)});
    std::uint32_t const exponent =
        mx4_exponent(largest_magnitude<Pack>({row.values}, group.begin, group.size()));
    once<Pack>([&] { *scale = static_cast<std::uint8_t>(exponent); });
    apply_to<Pack>(group, EncodeFp4{row, mx4_scale(exponent), width});
  }
};

}  // namespace shardlib::detail
