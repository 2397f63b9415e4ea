#pragma once

#include <shardlib/comm/group.hpp>

#include <string>
#include <string_view>
#include <vector>

namespace shardlib {

/// One dimension of a `Mesh`. Along the last, ranks are consecutive.
struct MeshAxis {
  std::string name;  ///< Unique within the mesh.
  int size;          ///< In ranks.
};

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

  /// As it was made with.
  [[nodiscard]] std::span<MeshAxis const> axes() const { return axes_; }

  /// Whether the calls that take an axis accept this name.
  [[nodiscard]] bool has(std::string_view axis) const;

  /// This rank's place along an axis.
  [[nodiscard]] int coordinate(std::string_view axis) const;

  /// The ranks that differ from this one on that axis alone.
  [[nodiscard]] Group<Place> const& along(std::string_view axis) const {
    return lines_[index_of(axis)];
  }

  /// Collective. The ranks that have this one's place on that axis: for "pipeline", its stage.
  [[nodiscard]] Group<Place> slice(std::string_view axis) const {
    return detail::subgroup(world_, world_.size() / along(axis).size(), coordinate(axis));
  }

 private:
  [[nodiscard]] std::size_t index_of(std::string_view axis) const;
  [[nodiscard]] int stride(std::size_t index) const;

  Group<Place> world_;
  std::vector<MeshAxis> axes_;
  std::vector<Group<Place>> lines_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/mesh.ipp>
#endif
