#pragma once

#include <shardlib/interop/c/groups.hpp>
#include <shardlib/optim/loss_scaler.hpp>

#include <memory>

namespace shardlib::detail::c {

template <>
struct Object<shardlib_scaler> {
  static constexpr std::string_view name = "shardlib_scaler";

  Object(Group<Place> const& group, LossScalerOptions const& options) : scaler{group, options} {}

  [[nodiscard]] LossScaler<Place>& source() { return scaler; }

  LossScaler<Place> scaler;
};

/// The C function that gives a scaler, or none, to the `scaled()` of an object. The object's
/// `scaler` keeps it alive.
template <class Handle>
int use_scaler(Handle handle, shardlib_scaler const* scaler) {
  return with(handle, [&](Object<Handle>& own) {
    auto const chosen = scaler == nullptr ? nullptr : object_of(*scaler);
    if (chosen) {
      own.scaled().use(chosen->scaler);
    } else {
      own.scaled().drop_scaler();
    }
    own.scaler = chosen;
  });
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_scaler_create(shardlib_group group, shardlib_scaler_options const* options,
                           shardlib_scaler* scaler) {
  return with(group, [&](Group<Place> const& on) {
    auto const checked = together(on, "the set-up of a loss scaler", [&] {
      required(scaler, "scaler");
      shardlib_scaler_options const given = or_zeros(options);
      LossScalerOptions converted;
      take(converted.initial_scale, given.initial_scale);
      take(converted.growth_factor, given.growth_factor);
      take(converted.backoff_factor, given.backoff_factor);
      take(converted.growth_interval, given.growth_interval);
      return converted;
    });
    create(*scaler, on, checked);
  });
}

int shardlib_scaler_scale(shardlib_scaler scaler, void* stream, float const** scale) {
  return with_source(scaler, stream, [&](auto& source, auto on) {
    required(scale, "scale");
    *scale = source.scale(on);
  });
}

int shardlib_scaler_destroy(shardlib_scaler scaler) { return destroy(scaler); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
