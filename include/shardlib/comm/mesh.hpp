#pragma once

#include <shardlib/comm/group.hpp>

#include <algorithm>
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
  Mesh(Group<Place> const& world, std::vector<MeshAxis> axes)
      : world_{world}, axes_{std::move(axes)} {
    std::string description;
    Index places = 1;
    for (MeshAxis const& axis : axes_) {
      description += detail::concat(description.empty() ? "" : ", ", detail::quote(axis.name),
                                    " of ", axis.size);
      places = std::clamp<Index>(places * axis.size, 0, Index{world.size()} + 1);
      if (std::ranges::count(axes_, axis.name, &MeshAxis::name) > 1) places = 0;
    }
    world.host().agree("the axes of a mesh", description);
    if (places != world.size()) {
      throw ShapeError("the axes ", description, " do not make a mesh of ", world.size(),
                       " ranks. Give each a name of its own, and sizes whose product is that.");
    }
    for (MeshAxis const& axis : axes_) {
      int const first = world.rank() - coordinate(axis.name) * stride(index_of(axis.name));
      lines_.push_back(detail::subgroup(world, axis.size, first));
    }
  }

  /// The group that it was made from.
  [[nodiscard]] Group<Place> const& world() const { return world_; }

  /// Whether the calls that take an axis accept this name.
  [[nodiscard]] bool has(std::string_view axis) const {
    return std::ranges::count(axes_, axis, &MeshAxis::name) > 0;
  }

  /// This rank's place along an axis.
  [[nodiscard]] int coordinate(std::string_view axis) const {
    std::size_t const index = index_of(axis);
    return world_.rank() / stride(index) % axes_[index].size;
  }

  /// The ranks that differ from this one on that axis alone.
  [[nodiscard]] Group<Place> const& along(std::string_view axis) const {
    return lines_[index_of(axis)];
  }

  /// Collective. The ranks that have this one's place on that axis: for "pipeline", its stage.
  [[nodiscard]] Group<Place> slice(std::string_view axis) const {
    return detail::subgroup(world_, world_.size() / along(axis).size(), coordinate(axis));
  }

 private:
  [[nodiscard]] std::size_t index_of(std::string_view axis) const {
    auto const found = std::ranges::find(axes_, axis, &MeshAxis::name);
    if (found != axes_.end()) return static_cast<std::size_t>(found - axes_.begin());
    std::vector<std::string> names;
    for (MeshAxis const& each : axes_) names.push_back(detail::quote(each.name));
    throw UsageError("the mesh has no axis ", detail::quote(axis), ". Use one of ",
                     detail::join(names), '.');
  }

  [[nodiscard]] int stride(std::size_t index) const {
    int product = 1;
    while (++index < axes_.size()) product *= axes_[index].size;
    return product;
  }

  Group<Place> world_;
  std::vector<MeshAxis> axes_;
  std::vector<Group<Place>> lines_;
};

}  // namespace shardlib
