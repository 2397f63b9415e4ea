#pragma once

#include <shardlib/fsdp/wrap.hpp>
#include <shardlib/interop/c/boundary.hpp>
#include <shardlib/interop/dlpack.hpp>
#include <shardlib/tensor/model.hpp>

#include <algorithm>

namespace shardlib::detail::c {

template <>
struct Object<shardlib_model> : Model<> {
  static constexpr std::string_view name = "shardlib_model";
  wrap::ByName units;
};

inline Model<>::Init init_from(shardlib_tensor_options const& options) {
  auto const kind = enumerator(options.init, SHARDLIB_INIT_NORMAL, "shardlib_init_kind");
  if (kind == SHARDLIB_INIT_UNIFORM) return init::Uniform{options.first, options.second};
  if (kind == SHARDLIB_INIT_NORMAL) return init::Normal{options.first, options.second};
  return init::Full{options.first};
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_model_create(shardlib_model* model) {
  return guarded([&] { create(*required(model, "model")); });
}

int shardlib_model_add(shardlib_model model, char const* name, int ndim, int64_t const* shape,
                       shardlib_tensor_options const* options, size_t* id) {
  return with(model, [&](Model<>& to) {
    shardlib_tensor_options const given = or_zeros(options);
    TensorRole const role = enumerator(given.role, TensorRole::averaged_buffer, "shardlib_role");
    TensorInfo const info{required(name, "name"), shape_from(ndim, shape, "the shape")};
    required(id, "id");
    TensorId const added = role >= TensorRole::buffer
                               ? to.add_buffer(info.name, info.shape, init_from(given),
                                               {.averaged = role == TensorRole::averaged_buffer})
                               : to.add(info.name, info.shape, init_from(given));
    if (role == TensorRole::frozen) to.freeze(added);
    *id = added.index;
  });
}

int shardlib_model_tie(shardlib_model model, char const* alias, size_t id) {
  return with(model, [&](Model<>& in) { in.tie(required(alias, "alias"), {id}); });
}

int shardlib_model_add_unit(shardlib_model model, char const* prefix, size_t* unit) {
  return with(model, [&](Object<shardlib_model>& to) {
    std::vector<std::string>& prefixes = to.units.prefixes;
    required(unit, "unit");
    if (std::ranges::count(prefixes, required(prefix, "prefix")) > 0) {
      throw UsageError(quote(prefix), " is a unit already. Add each once.");
    }
    prefixes.emplace_back(prefix);
    *unit = prefixes.size();
  });
}

int shardlib_model_destroy(shardlib_model model) { return destroy(model); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
