#pragma once

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/interop/c/optimizers.hpp>
#include <shardlib/interop/c/tensors.hpp>

#include <memory>
#include <utility>
#include <vector>

namespace shardlib::detail::c {

template <>
struct Object<shardlib_state> {
  static constexpr std::string_view name = "shardlib_state";

  explicit Object(Group<Place> const& on) : group{on} {}

  void add(State const& entry, std::shared_ptr<void const> source) {
    sources.push_back(std::move(source));
    entries.add(entry);
  }

  /// Collective, so that no rank waits for one that was given none.
  [[nodiscard]] std::filesystem::path checked(char const* path) const {
    group.host().together("the path of a checkpoint", [&] { required(path, "path"); });
    return path;
  }

  Group<Place> group;

  std::vector<std::shared_ptr<void const>> sources;
  State entries;
};

/// A C function that adds `entry_of(Object<Handle>&)` to a state.
template <class Handle, class EntryOf>
int add_to(shardlib_state state, Handle handle, EntryOf entry_of) {
  return with(state, [&](Object<shardlib_state>& own) {
    auto const source = object_of(handle);
    own.add(entry_of(*source), source);
  });
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_state_create(shardlib_group group, shardlib_state* state) {
  return with(group, [&](Group<Place> const& on) { create(*required(state, "state"), on); });
}

int shardlib_state_add_fsdp(shardlib_state state, shardlib_fsdp fsdp) {
  return add_to(state, fsdp, [](Fsdp& model) { return State(model); });
}

int shardlib_state_add_optimizer(shardlib_state state, shardlib_optimizer optimizer) {
  return add_to(state, optimizer, [](auto& own) { return State(*own.rule); });
}

int shardlib_state_add_tensor(shardlib_state state, shardlib_tensor tensor) {
  return add_to(state, tensor, [](auto& own) { return State(own); });
}

int shardlib_state_add_integer(shardlib_state state, char const* name, int64_t* variable) {
  return with(state, [&](auto& own) {
    own.add(value(required(name, "name"), *required(variable, "variable")), nullptr);
  });
}

int shardlib_save(shardlib_state state, char const* folder, void* stream) {
  return with(state, [&](auto& own) {
    shardlib::save(AnyGroup(own.group, CallStream{own.group, stream}.get()), own.checked(folder),
                   own.entries);
  });
}

int shardlib_load(shardlib_state state, char const* path, void* stream) {
  return with(state, [&](auto& own) {
    shardlib::load(AnyGroup(own.group, CallStream{own.group, stream}.get()), own.checked(path),
                   own.entries);
  });
}

int shardlib_export_weights(shardlib_state state, char const* folder, void* stream) {
  return with(state, [&](auto& own) {
    shardlib::export_weights(AnyGroup(own.group, CallStream{own.group, stream}.get()),
                             own.checked(folder), own.entries);
  });
}

int shardlib_state_destroy(shardlib_state state) { return destroy(state); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
