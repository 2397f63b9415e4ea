#pragma once

#include <shardlib/comm/group.hpp>

namespace shardlib::detail {

/// A group's ranks as a grid. A row of consecutive ranks shards a model; a column replicates.
template <class Place>
struct Mesh {
  /// Collective.
  /// @pre `shards` divides the size of `all`.
  Mesh(Group<Place> const& all, int shards)
      : world{all},
        shard{line(all, shards, all.rank() / shards)},
        replicate{line(all, all.size() / shards, all.rank() % shards)} {}

  Group<Place> world;
  Group<Place> shard;
  Group<Place> replicate;

 private:
  static Group<Place> line(Group<Place> const& all, int length, int color) {
    return length == all.size() ? all : all.split(color).value_or(all);
  }
};

}  // namespace shardlib::detail
