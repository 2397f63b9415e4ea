#pragma once

#include <shardlib/interop/c/optimizers.hpp>
#include <shardlib/optim/ema.hpp>

#include <memory>
#include <utility>

namespace shardlib::detail::c {

template <>
struct Object<shardlib_ema> {
  static constexpr std::string_view name = "shardlib_ema";

  Object(std::shared_ptr<Fsdp> of, EmaOptions const& options)
      : fsdp{std::move(of)}, ema{fsdp->source(), options} {}

  [[nodiscard]] Ema<Place>& source() { return ema; }

  std::shared_ptr<Fsdp> fsdp;
  Ema<Place> ema;
};

inline EmaOptions ema_options(shardlib_ema_options const& given) {
  EmaOptions options;
  bool is_biased = false;
  take(options.decay, given.decay);
  take(options.every, given.every);
  take(is_biased, given.biased);
  take(options.offload_to_host, given.offload_to_host);
  options.unbiased = !is_biased;
  return options;
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_ema_create(shardlib_fsdp fsdp, shardlib_ema_options const* options,
                        shardlib_ema* ema) {
  return guarded([&] {
    auto const owner = object_of(fsdp);
    EmaOptions const checked = together(owner->source().group(), "the options of an EMA", [&] {
      required(ema, "ema");
      return ema_options(or_zeros(options));
    });
    create(*ema, owner, checked);
  });
}

int shardlib_ema_follow_step(shardlib_ema ema, shardlib_optimizer optimizer, void* stream) {
  return with_source(ema, stream, [&](auto& source, auto on) {
    source.update(object_of(optimizer)->optimizer->last_report(on));
  });
}

int shardlib_ema_update(shardlib_ema ema, void* stream) {
  return with_source(ema, stream, [](auto& source, auto on) { source.update(on); });
}

int shardlib_ema_swapped_in(shardlib_ema ema, int (*work)(void*), void* context, void* stream) {
  return with_source(ema, stream, [&](auto& source, auto on) {
    required(work, "work");
    source.swapped_in(on, [&] { run_callback("`work`", [&] { return work(context); }); });
  });
}

int shardlib_ema_reset(shardlib_ema ema, void* stream) {
  return with_source(ema, stream, [](auto& source, auto on) { source.reset(on); });
}

int shardlib_ema_restore(shardlib_ema ema, void* stream) {
  return with_source(ema, stream, [](auto& source, auto on) { source.restore(on); });
}

int shardlib_ema_destroy(shardlib_ema ema) { return destroy(ema); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
