#pragma once

#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/core/callback.hpp>
#include <shardlib/storage/file.hpp>

#include <cstdint>
#include <optional>
#include <vector>

// Reads boxes of one stored piece, whatever its strides, as tiles that keep the file's own order.

namespace shardlib::detail {

/// A tile that will be transposed has so many rows, if it can, and so fills whole cache lines.
inline constexpr Index transposed_tile_rows = 64;

struct TileRequest {
  /// They lie within the stored piece, and none is empty.
  std::vector<Box> boxes;
  /// The most elements to stage at once. A chunk that has a checksum is read whole all the same.
  Index most_elements;
  /// The dimension along which the destination's elements are closest.
  std::optional<int> inner_dim{};
};

struct TileSink {
  /// Memory that wants a tile exactly as it will be laid out, or null. A tile that is read into
  /// such a place is not staged, and so has no limit of size.
  Callback<void*(Piece const& tile)> place_of;
  /// Takes a staged tile, which lasts until it returns. It may hold more than was asked for.
  Callback<void(Piece const& tile)> take;
};

/// Reads tiles that cover the boxes, and checks each chunk that has a checksum before it hands it
/// on. No such chunk is read twice. `buffer` grows as needed.
void read_tiles(File const& file, StoredPiece const& stored, TileRequest const& request,
                TileSink const& sink, std::vector<std::uint64_t>& buffer);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/stored_tiles.ipp>
#endif
