#pragma once

#include <shardlib/checkpoint/disk/stored_tiles.hpp>
#include <shardlib/tensor/copier.hpp>

#include <numeric>
#include <vector>

#include "checkpoint/fixtures.hpp"

namespace test {

/// A stored piece of int32 with any strides. Each element of its file holds its own position.
struct StridedFile {
  StridedFile(fs::path const& path, sl::Box const& box, sl::Shape const& strides)
      : stored{sl::detail::piece_to_store("t", sl::DType::int32, box)},
        file{written(path, box.sizes, strides)} {
    stored.strides = strides;
    stored.bytes = {0, static_cast<sl::Index>(file.size())};
  }

  /// Fills pieces through staged tiles, and returns those tiles' boxes.
  std::vector<sl::Box> read(std::vector<sl::Piece> const& wanted, sl::Index most_elements,
                            std::optional<int> inner_dim = {}) {
    std::vector<sl::Box> tiles;
    auto const nowhere = [](sl::Piece const& /*tile*/) -> void* { return nullptr; };
    auto const take = [&](sl::Piece const& tile) {
      tiles.push_back(tile.box);
      for (sl::Piece const& piece : wanted) sl::detail::copy_on_host(piece, tile);
    };
    sl::detail::read_tiles(file, stored, {sl::detail::boxes_in(wanted), most_elements, inner_dim},
                           {nowhere, take}, buffer);
    return tiles;
  }

  /// What the row-major elements of a box should be.
  [[nodiscard]] std::vector<std::int32_t> expected(sl::Box const& box) const {
    std::vector<std::int32_t> values;
    for (sl::Index i = 0; i < box.numel(); ++i) {
      sl::Index position = 0;
      sl::Index rest = i;
      for (int dim = box.sizes.ndim() - 1; dim >= 0; rest /= box.sizes[dim--]) {
        position += (box.offsets[dim] + rest % box.sizes[dim] - stored.box.offsets[dim]) *
                    stored.strides[dim];
      }
      values.push_back(static_cast<std::int32_t>(position));
    }
    return values;
  }

  sl::detail::StoredPiece stored;
  sl::detail::File file;
  std::vector<std::uint64_t> buffer;

 private:
  static sl::detail::File written(fs::path const& path, sl::Shape const& sizes,
                                  sl::Shape const& strides) {
    sl::Index count = 1;
    for (int dim = 0; dim < sizes.ndim(); ++dim) count += (sizes[dim] - 1) * strides[dim];
    std::vector<std::int32_t> positions(static_cast<std::size_t>(count));
    std::iota(positions.begin(), positions.end(), 0);
    return sl::detail::File::open(put(path, raw(positions)));
  }
};

}  // namespace test
