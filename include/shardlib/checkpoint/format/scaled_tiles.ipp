#pragma once

#include <shardlib/checkpoint/format/scaled_tiles.hpp>
#include <shardlib/core/fp8.hpp>
#include <shardlib/tensor/cast.hpp>

#include <algorithm>
#include <limits>

namespace shardlib::detail {

inline constexpr float largest_e4m3 = 448;
inline constexpr std::uint32_t quiet_nan_bits = 0x7fc00000U;

SHARDLIB_BODY bool dequantizes(StoredTensor const& tensor, DType wanted) {
  return tensor.format_dtype == codes_dtype && is_floating(wanted);
}

SHARDLIB_BODY StoredTensor const* codes_of(std::string_view name,
                                           std::span<StoredTensor const> tensors) {
  if (!name.ends_with(scales_suffix)) return nullptr;
  name.remove_suffix(scales_suffix.size());
  StoredTensor const* const codes = find_by_name(tensors, name);
  return codes != nullptr && codes->format_dtype == codes_dtype ? codes : nullptr;
}

SHARDLIB_BODY Box scales_box(Box const& box, Shape const& tile) {
  Box tiles = box;
  for (int side = 0; side < 2; ++side) {
    int const dim = box.sizes.ndim() - 2 + side;
    tiles.offsets[dim] = box.offsets[dim] / tile[side];
    tiles.sizes[dim] = ceil_div(extent_of(box, dim).end, tile[side]) - tiles.offsets[dim];
  }
  return tiles;
}

SHARDLIB_BODY std::array<HeaderEntry, 2> scaled_entries(std::string const& name, Shape const& shape,
                                                        Shape const& tile) {
  Shape const tiles = scales_box(Box::whole(shape), tile).sizes;
  return {to_store(StoredTensor{name, shape, DType::uint8, codes_dtype, shape}),
          to_store(stored_as(concat(name, scales_suffix), tiles, DType::float32))};
}

/// A row of one tile, or the part of it that lies in some piece.
struct TileRow {
  /// Its row-major positions in the piece's box.
  Range elements;
  /// Its scale's position in that box's `scales_box`.
  Index scale;
  /// How far its first element is from the piece's, by the piece's strides.
  Index offset;
};

template <class Visit>
void for_each_tile_row(Box const& box, Shape const& strides, Shape const& tile, Visit visit) {
  int const last = box.sizes.ndim() - 1;
  Box const tiles = scales_box(box, tile);
  Shape const tile_strides = row_major_strides(tiles.sizes);
  Range const columns = extent_of(box, last);
  for (Index at = 0, count = box.numel(); at < count;) {
    Index scale = 0;
    Index offset = 0;
    Index rest = at / columns.size();
    for (int dim = last - 1; dim >= 0; rest /= box.sizes[dim--]) {
      Index const position = rest % box.sizes[dim];
      Index const side = dim == last - 1 ? tile[0] : 1;
      scale += ((box.offsets[dim] + position) / side - tiles.offsets[dim]) * tile_strides[dim];
      offset += position * strides[dim];
    }
    for (Index i = 0; i < tiles.sizes[last]; ++i) {
      Index const begin = (tiles.offsets[last] + i) * tile[1];
      Index const length = clamp({begin, begin + tile[1]}, columns).size();
      visit(TileRow{{at, at + length}, scale + i, offset});
      at += length;
      offset += length * strides[last];
    }
  }
}

/// Rounds to nearest, ties to even, and saturates.
inline std::uint8_t to_e4m3(float finite) {
  float const value = std::clamp(finite, -largest_e4m3, largest_e4m3) / fp8_to_e4m3;
  return static_cast<std::uint8_t>(fp8_code(value, ieee::add(::fabsf(value), fp8_subnormal_bias)));
}

/// The scale that takes a tile's largest magnitude to the largest code. It is never subnormal,
/// since a reader that flushes those to zero would lose the whole tile.
inline float scale_for(float largest) {
  if (bit_cast<std::uint32_t>(largest) == 0) return 1;
  return std::max(ieee::divide(largest, largest_e4m3), std::numeric_limits<float>::min());
}

SHARDLIB_BODY void quantize_tiles(std::string_view name, Box const& box, Shape const& tile,
                                  float const* values, std::uint8_t* codes, float* scales) {
  Shape const strides = row_major_strides(box.sizes);
  std::span const all_scales{scales, static_cast<std::size_t>(scales_box(box, tile).numel())};
  std::ranges::fill(all_scales, 0.0F);
  for_each_tile_row(box, strides, tile, [&](TileRow const& row) {
    // Magnitudes order as their bits do, and those that are not finite come last.
    auto largest = bit_cast<std::uint32_t>(scales[row.scale]);
    for (Index i = row.elements.begin; i < row.elements.end; ++i)
      largest = std::max(largest, bit_cast<std::uint32_t>(values[i]) & 0x7fffffffU);
    scales[row.scale] = bit_cast<float>(largest);
    if (is_finite(scales[row.scale])) return;
    float const* const bad =
        std::find_if_not(values + row.elements.begin, values + row.elements.end,
                         [](float value) { return is_finite(value); });
    Index const at = bad - values;
    throw UsageError(quote(name), " is not finite at ",
                     first_box_of_part(box, {at, at + 1}).offsets,
                     ", so its tile has no scale. Mend the weights, or leave that tensor out of "
                     "`block_scaled`.");
  });
  for (float& scale : all_scales) scale = scale_for(scale);
  for_each_tile_row(box, strides, tile, [&](TileRow const& row) {
    float const scale = scales[row.scale];
    for (Index i = row.elements.begin; i < row.elements.end; ++i)
      codes[i] = to_e4m3(ieee::divide(values[i], scale));
  });
}

SHARDLIB_BODY void dequantize_tiles(Piece const& codes, Shape const& tile, float const* scales,
                                    float* values) {
  static std::array<float, 256> const decoded = [] {
    std::array<float, 256> all{};
    for (std::uint32_t code = 0; code < all.size(); ++code) {
      all[code] = (code & 0x7fU) == 0x7fU ? bit_cast<float>(quiet_nan_bits)
                                          : from_finite_fp8(code) * fp8_to_e4m3;
    }
    return all;
  }();
  Index const step = codes.strides[codes.strides.ndim() - 1];
  for_each_tile_row(codes.box, codes.strides, tile, [&](TileRow const& row) {
    auto const* const in = static_cast<std::uint8_t const*>(codes.data) + row.offset;
    float* const out = values + row.elements.begin;
    float const scale = scales[row.scale];
    for (Index i = 0, count = row.elements.size(); i < count; ++i)
      out[i] = ieee::multiply(decoded[in[i * step]], scale);
  });
}

SHARDLIB_BODY float from_e8m0(std::uint8_t code) {
  if (code == 0xff) return bit_cast<float>(quiet_nan_bits);
  return bit_cast<float>(code == 0 ? 1U << 22 : std::uint32_t{code} << 23);
}

}  // namespace shardlib::detail
