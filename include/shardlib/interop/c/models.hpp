#pragma once

#include <shardlib/fsdp/wrap.hpp>
#include <shardlib/interop/c/boundary.hpp>
#include <shardlib/interop/dlpack.hpp>
#include <shardlib/tensor/model.hpp>

#include <algorithm>

namespace shardlib::detail::c {

static_assert(SHARDLIB_AVERAGED_BUFFER == static_cast<int>(TensorRole::averaged_buffer));

template <>
struct Object<shardlib_model> : Model<> {
  static constexpr std::string_view name = "shardlib_model";
  wrap::ByName units;
};

inline TensorId add_tensor(Model<>& to, TensorInfo const& info,
                           shardlib_model_add_options const& given) {
  TensorRole const role = enumerator(given.role, TensorRole::averaged_buffer, "shardlib_role");
  auto const kind = enumerator(given.init, SHARDLIB_INIT_NORMAL, "shardlib_init_kind");
  auto const add = [&](auto const& op) {
    if (is_buffer(role))
      return to.add_buffer(info.name, info.shape, op,
                           {.averaged = role == TensorRole::averaged_buffer});
    TensorId const id = to.add(info.name, info.shape, op);
    if (role == TensorRole::frozen) to.freeze(id);
    return id;
  };
  if (kind == SHARDLIB_INIT_UNIFORM) return add(init::Uniform{given.first, given.second});
  if (kind == SHARDLIB_INIT_NORMAL) return add(init::Normal{given.first, given.second});
  return add(init::Full{given.first});
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_model_create(shardlib_model* model) {
  return guarded([&] { create(*required(model, "model")); });
}

int shardlib_model_add(shardlib_model model, char const* name, int ndim, int64_t const* shape,
                       shardlib_model_add_options const* options, size_t* id) {
  return with(model, [&](Model<>& to) {
    TensorInfo const info{required(name, "name"), shape_from(ndim, shape, "the shape")};
    required(id, "id");
    *id = add_tensor(to, info, or_zeros(options)).index;
  });
}

int shardlib_model_add_frozen(shardlib_model model, char const* name, int dtype, int ndim,
                              int64_t const* shape, size_t* id) {
  return with(model, [&](Model<>& to) {
    required(id, "id");
    *id = to.add_frozen(required(name, "name"), shape_from(ndim, shape, "the shape"),
                        dtype_named(dtype))
              .index;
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
