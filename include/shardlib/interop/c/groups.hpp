#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/core/scope.hpp>

#ifdef SHARDLIB_C_ON_CUDA
#include <shardlib/interop/c/on_cuda.cuh>
#else
#include <shardlib/interop/c/on_cpu.hpp>
#endif

// A function with C linkage is the same one in any namespace, so the `extern "C"` blocks of this
// folder define the functions of c.h. g++ does not carry their visibility across namespaces, so
// each block states it again.

namespace shardlib::detail::c {

template <>
struct Object<shardlib_group> : Group<Place> {
  static constexpr std::string_view name = "shardlib_group";
  explicit Object(Group<Place> const& group) : Group<Place>{group} {}
};

inline shardlib_group handle_on(Group<Place> const& group) {
  shardlib_group handle{};
  create(handle, group);
  return handle;
}

/// The result is checked first, so that no group is made only to be lost.
inline int make_group(shardlib_group* result, Callback<Group<Place>()> make) {
  return guarded([&] {
    required(result, "group");
    *result = handle_on(make());
  });
}

/// Collective. Returns what `convert` makes of a call's arguments. If any rank's are bad, every
/// rank throws, so that none goes on to wait for it.
template <class Convert>
auto together(Group<Place> const& group, std::string_view what, Convert const& convert) {
  decltype(convert()) result{};
  group.host().together(what, [&] { result = convert(); });
  return result;
}

/// A C function that calls `work(source, StreamRef<Place>)` with the `source()` of an object.
template <class Handle, class Work>
int with_source(Handle handle, void* stream, Work const& work) noexcept {
  return with(handle, [&](Object<Handle>& own) {
    work(own.source(), CallStream{own.source().group(), stream}.get());
  });
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_launch(int ranks, shardlib_group_options const* options,
                    int (*body)(shardlib_group, void*), void* context) {
  auto const run_rank = [&](Group<Place>& world) {
    shardlib_group const handle = handle_on(world);
    Scope const destroy_handle{[&] { shardlib_group_destroy(handle); }};  // unless the body has
    run_callback("its body", [&] { return body(handle, context); });
  };
  return guarded([&] {
    required(body, "body");
    launch_ranks(ranks, options, run_rank);
  });
}

int shardlib_group_connect(shardlib_group_options const* options, shardlib_group* group) {
  return make_group(group, [&] { return connect_ranks(options); });
}

int shardlib_group_borrow(void* communicator, shardlib_group_options const* options,
                          shardlib_group* group) {
  return make_group(group,
                    [&] { return borrow_ranks(required(communicator, "communicator"), options); });
}

int shardlib_group_from_transport(shardlib_transport const* transport,
                                  shardlib_group_options const* options, shardlib_group* group) {
  return make_group(group, [&] { return ranks_over(*required(transport, "transport"), options); });
}

int shardlib_group_split(shardlib_group group, int color, int key, shardlib_group* part) {
  return make_group(part, [&] {
    if (auto const made = object_of(group)->split(color, key)) return *made;
    throw UsageError("the colour is ", color, ", so this rank is in no group. Use 0 or more.");
  });
}

int shardlib_group_with_threads(shardlib_group group, int threads, shardlib_group* result) {
  return make_group(result, [&] { return threaded(*object_of(group), threads); });
}

int shardlib_group_rank(shardlib_group group, int* rank) {
  return with(group, [&](Group<Place> const& on) { *required(rank, "rank") = on.rank(); });
}

int shardlib_group_size(shardlib_group group, int* size) {
  return with(group, [&](Group<Place> const& on) { *required(size, "size") = on.size(); });
}

int shardlib_group_synchronize(shardlib_group group, void* stream) {
  return with(group, [&](Group<Place> const& on) { on.synchronize(CallStream{on, stream}.get()); });
}

int shardlib_group_destroy(shardlib_group group) { return destroy(group); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
