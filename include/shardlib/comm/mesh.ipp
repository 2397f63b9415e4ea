#pragma once

#include <shardlib/comm/mesh.hpp>

#include <algorithm>

namespace shardlib {

template <class Place>
Mesh<Place>::Mesh(Group<Place> const& world, std::vector<MeshAxis> axes)
    : world_{world}, axes_{std::move(axes)} {
  std::string description;
  Index places = 1;
  for (MeshAxis const& axis : axes_) {
    description += detail::concat(description.empty() ? "" : ", ", detail::quote(axis.name), " of ",
                                  axis.size);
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

template <class Place>
bool Mesh<Place>::has(std::string_view axis) const {
  return std::ranges::count(axes_, axis, &MeshAxis::name) > 0;
}

template <class Place>
int Mesh<Place>::coordinate(std::string_view axis) const {
  std::size_t const index = index_of(axis);
  return world_.rank() / stride(index) % axes_[index].size;
}

template <class Place>
std::size_t Mesh<Place>::index_of(std::string_view axis) const {
  auto const found = std::ranges::find(axes_, axis, &MeshAxis::name);
  if (found != axes_.end()) return static_cast<std::size_t>(found - axes_.begin());
  std::vector<std::string> names;
  for (MeshAxis const& each : axes_) names.push_back(detail::quote(each.name));
  throw UsageError("the mesh has no axis ", detail::quote(axis), ". Use one of ",
                   detail::join(names), '.');
}

template <class Place>
int Mesh<Place>::stride(std::size_t index) const {
  int product = 1;
  while (++index < axes_.size()) product *= axes_[index].size;
  return product;
}

}  // namespace shardlib
