#pragma once

#include <shardlib/comm/any_group.hpp>

#ifdef SHARDLIB_C_ON_CUDA
#include <shardlib/interop/c/on_cuda.cuh>
#else
#include <shardlib/interop/c/on_cpu.hpp>
#endif

// A function with C linkage is the same one in any namespace, so these define those of c.h.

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

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_launch(int ranks, shardlib_group_options const* options,
                    int (*body)(shardlib_group, void*), void* context) {
  auto const run_rank = [&](Group<Place>& world) {
    shardlib_group const handle = handle_on(world);
    last_error.front() = 0;
    int const status = body(handle, context);
    std::string const cause = last_error.data();
    shardlib_group_destroy(handle);  // it fails only if the body has done so itself
    if (status == 0) return;
    if (cause.empty()) throw RankError("its body returned ", status, '.');
    bool const is_code = status > 0 && status <= SHARDLIB_ERROR_NUMERIC;
    Failure{is_code ? static_cast<ErrorKind>(status - 1) : ErrorKind::rank_failed, cause}.raise();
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
