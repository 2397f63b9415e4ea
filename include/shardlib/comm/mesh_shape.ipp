#pragma once

#include <shardlib/comm/mesh_shape.hpp>
#include <shardlib/core/error.hpp>

#include <algorithm>
#include <map>

namespace shardlib {

SHARDLIB_BODY std::optional<MeshShape> MeshShape::by_host(
    std::span<std::uint64_t const> host_of_rank) {
  std::map<std::uint64_t, std::size_t> row_of;
  std::vector<std::vector<int>> rows;
  for (int rank = 0; std::uint64_t const host : host_of_rank) {
    std::size_t const row = row_of.emplace(host, rows.size()).first->second;
    rows.resize(row_of.size());
    rows[row].push_back(rank++);
  }
  if (rows.empty()) return std::nullopt;
  MeshShape shape{
      {{"host", static_cast<int>(rows.size())}, {"local", static_cast<int>(rows.front().size())}}};
  for (std::vector<int> const& row : rows) {
    if (row.size() != rows.front().size()) return std::nullopt;
    shape.ranks.insert(shape.ranks.end(), row.begin(), row.end());
  }
  if (std::ranges::is_sorted(shape.ranks)) shape.ranks.clear();
  return shape;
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
