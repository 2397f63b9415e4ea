#pragma once

#include <shardlib/comm/mesh.hpp>

namespace shardlib {

template <class Place>
Mesh<Place>::Mesh(Group<Place> const& world, std::vector<MeshAxis> axes)
    : world_{world}, shape_{std::move(axes)} {
  world.host().agree("the axes of a mesh", shape_.describe());
  shape_.require_ranks(world.size());
  for (std::size_t axis = 0; axis < shape_.axes.size(); ++axis)
    lines_.push_back(line_along(world, shape_, axis));
}

}  // namespace shardlib
