#pragma once

#include <shardlib/checkpoint/format/safetensors_format.hpp>
#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/tensor/piece.hpp>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

// Block-scaled FP8. The tensor X holds E4M3 codes, and X_scale_inv one scale for each tile of X's
// last two dimensions. The tiles at the far edges may be short. A value is its code times its
// tile's scale.

namespace shardlib::detail {

inline constexpr std::string_view codes_dtype = "F8_E4M3";
inline constexpr std::string_view scales_suffix = "_scale_inv";
/// The tile of a model that states none.
inline Shape usual_tile() { return {128, 128}; }

/// Whether reading the tensor as `wanted` applies scales, in place of giving its bits.
bool dequantizes(StoredTensor const& tensor, DType wanted);

/// The codes whose scales would have this name, or null.
/// @pre The tensors are sorted by name.
StoredTensor const* codes_of(std::string_view name, std::span<StoredTensor const> tensors);

/// The scales of the tiles that a box meets, as a box of the tensor of scales.
Box scales_box(Box const& box, Shape const& tile);

/// The header entries of a tensor's codes, which count as uint8, and of its float32 scales.
std::array<HeaderEntry, 2> scaled_entries(std::string const& name, Shape const& shape,
                                          Shape const& tile);

/// Quantises whole tiles of the tensor `name`. `values` and `codes` are row-major arrays of `box`,
/// and `scales` is one of its `scales_box`. A tile's result depends on no other tile.
/// @pre The box begins where a tile does, and ends where one does.
/// @throws UsageError for a value that is not finite.
void quantize_tiles(std::string_view name, Box const& box, Shape const& tile, float const* values,
                    std::uint8_t* codes, float* scales);

/// Fills `values`, a row-major array of the box of `codes`, which may cut tiles. `scales` is a
/// row-major array of that box's `scales_box`.
void dequantize_tiles(Piece const& codes, Shape const& tile, float const* scales, float* values);

/// The power of two that an E8M0 scale stands for, or NaN.
float from_e8m0(std::uint8_t code);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/scaled_tiles.ipp>
#endif
