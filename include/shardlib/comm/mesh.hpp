#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/comm/mesh_shape.hpp>

#include <string>
#include <string_view>
#include <vector>

namespace shardlib {

/// Collective. The ranks of `world` that differ from this one only on the axis with this index.
/// @pre `shape` has a place for each rank of `world`.
template <class Place>
Group<Place> line_along(Group<Place> const& world, MeshShape const& shape, std::size_t axis) {
  if (shape.axes[axis].size == world.size() && shape.ranks.empty()) return world;
  return world.split(shape.line_of(world.rank(), axis), shape.place_of(world.rank()))
      .value_or(world);
}

/// A group's ranks as a row-major grid with named axes, such as {{"pipeline", 2}, {"shard", 4}}.
///
/// Only the constructor and `slice` communicate. An unknown axis is a `UsageError`. References last
/// as long as the mesh, and copies of its groups may outlive it.
template <class Place = Cpu>
class Mesh {
 public:
  /// Collective.
  /// @throws ShapeError unless the sizes multiply to the size of `world`.
  Mesh(Group<Place> const& world, std::vector<MeshAxis> axes);

  /// The group that it was made from.
  [[nodiscard]] Group<Place> const& world() const { return world_; }

  /// The axes that it was made with, and the grid of ranks that they form.
  /// @{
  [[nodiscard]] std::span<MeshAxis const> axes() const { return shape_.axes; }
  [[nodiscard]] MeshShape const& shape() const { return shape_; }
  /// @}

  /// Whether the calls that take an axis accept this name.
  [[nodiscard]] bool has(std::string_view axis) const { return shape_.has(axis); }

  /// This rank's place along an axis.
  [[nodiscard]] int coordinate(std::string_view axis) const {
    return shape_.coordinate(world_.rank(), shape_.index_of(axis));
  }

  /// The ranks that differ from this one on that axis alone.
  [[nodiscard]] Group<Place> const& along(std::string_view axis) const {
    return lines_[shape_.index_of(axis)];
  }

  /// Collective. The ranks that have this one's place on that axis: for "pipeline", its stage.
  [[nodiscard]] Group<Place> slice(std::string_view axis) const {
    return along(axis).size() == 1 ? world_ : world_.split(coordinate(axis)).value_or(world_);
  }

 private:
  Group<Place> world_;
  MeshShape shape_;
  std::vector<Group<Place>> lines_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/mesh.ipp>
#endif
