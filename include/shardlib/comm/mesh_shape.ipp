#pragma once

#include <shardlib/comm/mesh_shape.hpp>
#include <shardlib/core/error.hpp>

#include <algorithm>
#include <unordered_map>

namespace shardlib {

SHARDLIB_BODY std::optional<MeshShape> MeshShape::by_host(
    std::span<std::uint64_t const> host_of_rank) {
  auto const count = static_cast<int>(host_of_rank.size());
  if (count == 0) return std::nullopt;
  auto const locals = static_cast<int>(std::ranges::count(host_of_rank, host_of_rank.front()));
  MeshShape shape{{{"host", count / locals}, {"local", locals}}};
  if (count % locals != 0) return std::nullopt;
  // Each host has a run of places, in the order of the hosts' first ranks.
  struct Places {
    int next;
    int end;
  };
  std::unordered_map<std::uint64_t, Places> places_of_host;
  shape.ranks.resize(host_of_rank.size());
  for (int rank = 0; rank < count; ++rank) {
    int const taken = static_cast<int>(places_of_host.size()) * locals;
    Places& places =
        places_of_host.try_emplace(host_of_rank[rank], Places{taken, taken + locals}).first->second;
    if (places.next == places.end || places.next == count) return std::nullopt;
    shape.ranks[places.next++] = rank;
  }
  if (std::ranges::is_sorted(shape.ranks)) shape.ranks.clear();
  return shape;
}

SHARDLIB_BODY std::string MeshShape::describe() const {
  std::string text;
  for (MeshAxis const& axis : axes)
    text += detail::concat(text.empty() ? "" : ", ", detail::quote(axis.name), " of ", axis.size);
  return text;
}

SHARDLIB_BODY void MeshShape::require_ranks(int count) const {
  Index places = 1;
  for (MeshAxis const& axis : axes) {
    places = std::clamp<Index>(places * axis.size, 0, Index{count} + 1);
    if (std::ranges::count(axes, axis.name, &MeshAxis::name) > 1) places = 0;
  }
  if (places == count) return;
  throw ShapeError("the axes ", describe(), " do not make a mesh of ", count,
                   " ranks. Give each a name of its own, and sizes whose product is that.");
}

SHARDLIB_BODY bool MeshShape::has(std::string_view axis) const {
  return std::ranges::count(axes, axis, &MeshAxis::name) > 0;
}

SHARDLIB_BODY int MeshShape::size() const {
  return axes.empty() ? 1 : axes.front().size * stride(0);
}

SHARDLIB_BODY int MeshShape::place_of(int rank) const {
  return ranks.empty() ? rank : static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
}

SHARDLIB_BODY std::size_t MeshShape::index_of(std::string_view axis) const {
  auto const found = std::ranges::find(axes, axis, &MeshAxis::name);
  if (found != axes.end()) return static_cast<std::size_t>(found - axes.begin());
  std::vector<std::string> names;
  names.reserve(axes.size());
  for (MeshAxis const& each : axes) names.push_back(detail::quote(each.name));
  throw UsageError("the mesh has no axis ", detail::quote(axis), ". Use one of ",
                   detail::join(names), '.');
}

SHARDLIB_BODY int MeshShape::coordinate(int rank, std::size_t axis) const {
  return place_of(rank) / stride(axis) % axes[axis].size;
}

SHARDLIB_BODY int MeshShape::line_of(int rank, std::size_t axis) const {
  return place_of(rank) - coordinate(rank, axis) * stride(axis);
}

SHARDLIB_BODY int MeshShape::stride(std::size_t axis) const {
  int product = 1;
  while (++axis < axes.size()) product *= axes[axis].size;
  return product;
}

}  // namespace shardlib
