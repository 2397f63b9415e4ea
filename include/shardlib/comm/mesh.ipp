#pragma once

#include <shardlib/comm/mesh.hpp>

#include <algorithm>

namespace shardlib {

template <class Place>
Mesh<Place>::Mesh(Group<Place> const& world, std::vector<MeshAxis> axes)
    : world_{world}, shape_{std::move(axes)} {
  std::string description;
  Index places = 1;
  for (MeshAxis const& axis : shape_.axes) {
    description += detail::concat(description.empty() ? "" : ", ", detail::quote(axis.name), " of ",
                                  axis.size);
    places = std::clamp<Index>(places * axis.size, 0, Index{world.size()} + 1);
    if (std::ranges::count(shape_.axes, axis.name, &MeshAxis::name) > 1) places = 0;
  }
  world.host().agree("the axes of a mesh", description);
  if (places != world.size()) {
    throw ShapeError("the axes ", description, " do not make a mesh of ", world.size(),
                     " ranks. Give each a name of its own, and sizes whose product is that.");
  }
  for (std::size_t axis = 0; axis < shape_.axes.size(); ++axis)
    lines_.push_back(line_along(world, shape_, axis));
}

template <class Place>
bool Mesh<Place>::has(std::string_view axis) const {
  return std::ranges::count(shape_.axes, axis, &MeshAxis::name) > 0;
}

}  // namespace shardlib
