#pragma once

#include <shardlib/core/config.hpp>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardlib {

/// One dimension of a grid of ranks.
struct MeshAxis {
  std::string name;  ///< Unique within the grid.
  int size;          ///< In ranks.
};

/// A row-major grid of ranks with named axes. It is plain data, and a `Mesh` adds its groups.
struct MeshShape {
  /// The axes, outermost first. Places along the last one are consecutive.
  std::vector<MeshAxis> axes;
  /// The rank at each place of the grid. If it is empty, rank r is at place r.
  std::vector<int> ranks{};

  /// The axes {"host", "local"}, with a row for each host however the launcher has dealt the ranks
  /// out. Each row and the first column rise. There is none if hosts differ in their rank counts.
  /// @param host_of_rank Any number that is equal for the ranks of one host, and for no others.
  static std::optional<MeshShape> by_host(std::span<std::uint64_t const> host_of_rank);

  /// Such as "'data' of 4, 'tensor' of 2".
  [[nodiscard]] std::string describe() const;
  /// @throws ShapeError unless the axes have names of their own, and make a grid of `count` ranks.
  void require_ranks(int count) const;

  /// Whether an axis has this name.
  [[nodiscard]] bool has(std::string_view axis) const;
  /// The number of ranks.
  [[nodiscard]] int size() const;
  /// The ranks along one axis. It throws as `index_of` does.
  [[nodiscard]] int size(std::string_view axis) const { return axes[index_of(axis)].size; }
  /// The rank at a place of the grid, and the place of a rank.
  /// @{
  [[nodiscard]] int rank_at(int place) const {
    return ranks.empty() ? place : ranks[static_cast<std::size_t>(place)];
  }
  [[nodiscard]] int place_of(int rank) const;
  /// @}
  /// The index in `axes` of the axis with this name.
  /// @throws UsageError if no axis has that name.
  [[nodiscard]] std::size_t index_of(std::string_view axis) const;
  /// The rank's place along the axis that has this index.
  [[nodiscard]] int coordinate(int rank, std::size_t axis) const;
  /// Numbers the line along that axis which the rank is on, by the first place of the line.
  [[nodiscard]] int line_of(int rank, std::size_t axis) const;

 private:
  [[nodiscard]] int stride(std::size_t axis) const;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/mesh_shape.ipp>
#endif
