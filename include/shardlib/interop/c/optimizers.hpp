#pragma once

#include <shardlib/interop/c/fsdp.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/sgd.hpp>

#include <memory>
#include <utility>

namespace shardlib::detail::c {

inline std::unique_ptr<Optimizer<Place>> make_optimizer(Fsdp& model,
                                                        shardlib_optimizer_options const& given) {
  std::vector<ParameterGroup> const groups{
      {.select = fewer_dimensions_than(given.decayed_ndim), .weight_decay = 0}};
  if (enumerator(given.kind, SHARDLIB_SGD, "shardlib_optimizer_kind") == SHARDLIB_SGD) {
    return std::make_unique<Sgd<Place>>(model, SgdOptions{.lr = given.lr,
                                                          .momentum = given.momentum,
                                                          .weight_decay = given.weight_decay,
                                                          .groups = groups});
  }
  return std::make_unique<AdamW<Place>>(model, AdamWOptions{given.lr, given.beta1, given.beta2,
                                                            given.eps, given.weight_decay, groups});
}

template <>
struct Object<shardlib_optimizer> {
  static constexpr std::string_view name = "shardlib_optimizer";

  Object(std::shared_ptr<Fsdp> source, shardlib_optimizer_options const& options)
      : model{std::move(source)}, rule{make_optimizer(*model, options)} {}

  std::shared_ptr<Fsdp> model;
  std::unique_ptr<Optimizer<Place>> rule;
};

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

shardlib_optimizer_options shardlib_optimizer_defaults(int kind) {
  SgdOptions const sgd;
  AdamWOptions const adamw;
  if (kind == SHARDLIB_SGD) return {kind, 0, sgd.lr, sgd.weight_decay, 0, 0, 0, sgd.momentum, {}};
  return {kind, 0, adamw.lr, adamw.weight_decay, adamw.beta1, adamw.beta2, adamw.eps, 0, {}};
}

int shardlib_optimizer_create(shardlib_fsdp fsdp, shardlib_optimizer_options const* options,
                              shardlib_optimizer* optimizer) {
  return guarded([&] {
    create(*required(optimizer, "optimizer"), object_of(fsdp),
           options == nullptr ? shardlib_optimizer_defaults(SHARDLIB_ADAMW)
                              : understood(*options, "options"));
  });
}

int shardlib_optimizer_set_lr(shardlib_optimizer optimizer, double lr, void* stream) {
  return with(optimizer, [&](auto& own) {
    own.rule->set_rates([&](double /*first*/) { return lr; },
                        CallStream{own.model->group(), stream}.get());
  });
}

int shardlib_step(shardlib_optimizer optimizer, double max_norm, void* stream,
                  shardlib_step_report* report) {
  return with(optimizer, [&](auto& own) {
    auto const pending = shardlib::step(*own.rule, ClipOptions{max_norm},
                                        CallStream{own.model->group(), stream}.get());
    if (report == nullptr) return;
    StepReport const found = pending.read();
    *report = {found.updates, found.loss, found.grad_norm, found.skipped ? 1 : 0, {}};
  });
}

int shardlib_discard(shardlib_optimizer optimizer, void* stream) {
  return with(optimizer, [&](auto& own) {
    shardlib::discard(*own.rule, CallStream{own.model->group(), stream}.get());
  });
}

int shardlib_optimizer_destroy(shardlib_optimizer optimizer) { return destroy(optimizer); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
