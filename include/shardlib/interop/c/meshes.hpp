#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/interop/c/sharded_model.hpp>

#include <string>
#include <utility>
#include <vector>

namespace shardlib::detail::c {

template <>
struct Object<shardlib_mesh> : Mesh<Place> {
  static constexpr std::string_view name = "shardlib_mesh";
  using Mesh<Place>::Mesh;
};

inline Split split_from(std::string axis, shardlib_layout const& given) {
  Split split{std::move(axis), given.dim};
  take(split.groups, given.groups);
  for (shardlib_segment const& each :
       list_of(given.segments, given.segment_count, "layout.segments")) {
    Segment& segment = split.segments.emplace_back(understood(each, "layout.segments[i]").size);
    take(segment.block, each.block);
    take(segment.repeats, each.repeated);
  }
  return split;
}

inline AxisLayout layout_from(shardlib_layout const& given) {
  std::string const axis = required(given.axis, "layout.axis");
  auto const kind =
      enumerator(given.kind, SHARDLIB_LAYOUT_PARTIAL_GRADIENT, "shardlib_layout_kind");
  if (kind == SHARDLIB_LAYOUT_SPLIT) return split_from(axis, given);
  if (given.dim != 0 || given.segment_count != 0 || given.groups != 0) {
    throw UsageError("the layout on ", quote(axis),
                     " has a dim, segments or groups, but is no split. Leave them zero.");
  }
  if (kind == SHARDLIB_LAYOUT_REPLICATED) return Replicated{axis};
  return PartialGradient{axis};
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_mesh_create(shardlib_group group, shardlib_mesh_axis const* axes, size_t count,
                         shardlib_mesh* mesh) {
  return with(group, [&](Group<Place> const& world) {
    auto const checked = together(world, "the axes of a mesh", [&] {
      required(mesh, "mesh");
      std::vector<MeshAxis> converted;
      for (shardlib_mesh_axis const& axis : list_of(axes, count, "axes"))
        converted.push_back({required(axis.name, "axes[i].name"), axis.size});
      return converted;
    });
    create(*mesh, world, checked);
  });
}

int shardlib_mesh_along(shardlib_mesh mesh, char const* axis, shardlib_group* group) {
  return make_group(group, [&] { return object_of(mesh)->along(required(axis, "axis")); });
}

int shardlib_mesh_coordinate(shardlib_mesh mesh, char const* axis, int* place) {
  return with(mesh, [&](Mesh<Place> const& own) {
    *required(place, "place") = own.coordinate(required(axis, "axis"));
  });
}

int shardlib_even_share(int64_t total, int place, int places, int64_t* first, int64_t* count) {
  return guarded([&] {
    if (total < 0 || place < 0 || place >= places) {
      throw UsageError("cannot give place ", place, " of ", places, " a share of ", total,
                       ". Count places from 0, and share 0 or more.");
    }
    required(count, "count");
    Range const share = even_share(total, place, places);
    *required(first, "first") = share.begin;
    *count = share.size();
  });
}

int shardlib_model_place(shardlib_model model, size_t id, shardlib_layout const* layout) {
  return with(model, [&](Model<>& in) {
    in.place(TensorId{id}, layout_from(understood(*required(layout, "layout"), "layout")));
  });
}

int shardlib_fsdp_create_on_mesh(shardlib_mesh mesh, shardlib_model model,
                                 shardlib_fsdp_options const* options, shardlib_fsdp* fsdp) {
  return with(mesh, [&](Mesh<Place> const& on) {
    ModelRequest{on.world(), model, options, fsdp}.make(on);
  });
}

int shardlib_fsdp_data_group(shardlib_fsdp fsdp, shardlib_group* group) {
  return make_group(group, [&] { return object_of(fsdp)->model->data_group(); });
}

int shardlib_fsdp_local(shardlib_fsdp fsdp, size_t id, shardlib_local_tensor* local) {
  return with(fsdp, [&](Fsdp& own) { *required(local, "local") = own.local({id}); });
}

int shardlib_mesh_destroy(shardlib_mesh mesh) { return destroy(mesh); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
