#pragma once

#include <shardlib/interop/c/optimizer_options.hpp>
#include <shardlib/interop/c/scalers.hpp>
#include <shardlib/interop/c/sharded_model.hpp>
#include <shardlib/interop/c/tables.hpp>

#include <memory>
#include <utility>
#include <vector>

namespace shardlib::detail::c {

template <>
struct Object<shardlib_optimizer> {
  static constexpr std::string_view name = "shardlib_optimizer";

  Object(std::shared_ptr<void const> source, std::unique_ptr<Optimizer<Place>> made, double lr)
      : trained{std::move(source)}, optimizer{std::move(made)}, first_lr{lr} {}

  [[nodiscard]] Optimizer<Place>& source() const { return *optimizer; }
  [[nodiscard]] Optimizer<Place>& scaled() const { return *optimizer; }

  /// The model or the tables.
  std::shared_ptr<void const> trained;
  std::shared_ptr<Object<shardlib_scaler>> scaler;
  std::unique_ptr<Optimizer<Place>> optimizer;
  double first_lr;
  /// Those of the last step that this one led. It is kept so that later steps allocate nothing.
  std::vector<Optimizer<Place>*> stepping;
};

inline constexpr std::string_view optimizer_set_up = "the set-up of an optimizer";

/// Dense tables, which keep theirs alive.
struct KeptDenseTables {
  explicit KeptDenseTables(std::shared_ptr<Object<shardlib_tables>> of) : tables{std::move(of)} {}

  std::shared_ptr<Object<shardlib_tables>> tables;
  DenseTables<Place> dense{tables->tables};
};

/// Collective. `owner` keeps `source` alive.
template <class Source>
void create_dense_optimizer(Source& source, std::shared_ptr<void const> owner,
                            shardlib_optimizer_options const* options,
                            shardlib_optimizer* optimizer) {
  shardlib_optimizer_options const given =
      options == nullptr ? shardlib_optimizer_defaults(SHARDLIB_ADAMW) : *options;
  auto const checked = [&]<class Options>(Options const& /*defaults*/) {
    return together(source.group(), optimizer_set_up, [&] {
      required(optimizer, "optimizer");
      enumerator(given.kind, SHARDLIB_SGD, "shardlib_optimizer_kind");
      return dense_options<Options>(understood(given, "options"), source.shards());
    });
  };
  std::unique_ptr<Optimizer<Place>> made;
  if (given.kind == SHARDLIB_SGD) {
    made = std::make_unique<Sgd<Place>>(source, checked(SgdOptions{}));
  } else {
    made = std::make_unique<AdamW<Place>>(source, checked(AdamWOptions{}));
  }
  create(*optimizer, std::move(owner), std::move(made), given.lr);
}

/// The C function that calls `work(std::vector<Optimizer<Place>*> const&, StreamRef<Place>)`.
template <class Work>
int with_optimizers(shardlib_optimizer const* optimizers, std::size_t count, void* stream,
                    Work const& work) {
  return guarded([&] {
    if (count == 0) throw UsageError("a step has no optimizer. Give it at least one.");
    std::span const handles = list_of(optimizers, count, "optimizers");
    auto const first = object_of(handles.front());
    first->stepping.clear();
    for (shardlib_optimizer const each : handles)
      first->stepping.push_back(object_of(each)->optimizer.get());
    work(first->stepping, CallStream{first->optimizer->group(), stream}.get());
  });
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

shardlib_optimizer_options shardlib_optimizer_defaults(int kind) {
  shardlib_optimizer_options options{};
  options.kind = kind;
  if (kind == SHARDLIB_SGD) {
    SgdOptions const sgd;
    options.lr = sgd.lr;
    options.weight_decay = sgd.weight_decay;
    options.momentum = sgd.momentum;
  } else {
    AdamWOptions const adamw;
    options.lr = adamw.lr;
    options.weight_decay = adamw.weight_decay;
    options.beta1 = adamw.beta1;
    options.beta2 = adamw.beta2;
    options.eps = adamw.eps;
  }
  return options;
}

int shardlib_optimizer_create(shardlib_fsdp fsdp, shardlib_optimizer_options const* options,
                              shardlib_optimizer* optimizer) {
  return guarded([&] {
    auto const owner = object_of(fsdp);
    create_dense_optimizer(owner->source(), owner, options, optimizer);
  });
}

int shardlib_optimizer_create_dense(shardlib_tables tables,
                                    shardlib_optimizer_options const* options,
                                    shardlib_optimizer* optimizer) {
  return guarded([&] {
    auto const owner = object_of(tables);
    std::shared_ptr<DenseTables<Place>> left = owner->dense.lock();
    if (!left) {
      auto const both = std::make_shared<KeptDenseTables>(owner);
      owner->dense = left = {both, &both->dense};
    }
    if (left->shards().empty())
      throw UsageError(
          "every table has an optimizer already. Leave some out of the sparse ones with `only`.");
    create_dense_optimizer(*left, left, options, optimizer);
  });
}

int shardlib_optimizer_create_sparse(shardlib_tables tables, shardlib_sparse_options const* options,
                                     shardlib_optimizer* optimizer) {
  return guarded([&] {
    auto const owner = object_of(tables);
    shardlib_sparse_options given{};
    SparseOptions const checked = together(owner->tables.group(), optimizer_set_up, [&] {
      required(optimizer, "optimizer");
      given = or_zeros(options);
      visit_row_rule(given.rule, [&](auto rule) { configured(rule, given); });
      return sparse_options(given, owner->tables.shards());
    });
    auto const make = [&](auto rule) -> std::unique_ptr<Optimizer<Place>> {
      return std::make_unique<SparseOptimizer<decltype(rule), Place>>(
          owner->tables, configured(rule, given), checked);
    };
    create(*optimizer, owner, visit_row_rule(given.rule, make), checked.lr);
  });
}

int shardlib_optimizer_set_lr(shardlib_optimizer optimizer, double lr, void* stream) {
  return with(optimizer, [&](auto& own) {
    auto const rate = [&](double first) {
      if (first == own.first_lr) return lr;
      if (own.first_lr != 0) return lr * (first / own.first_lr);
      throw UsageError(
          "the optimizer was made with a rate of 0, so its groups have no ratio to keep. Use "
          "shardlib_optimizer_set_rates.");
    };
    own.optimizer->set_rates(rate, CallStream{own.optimizer->group(), stream}.get());
  });
}

int shardlib_optimizer_set_rates(shardlib_optimizer optimizer, double (*rate)(void*, double),
                                 void* context, void* stream) {
  return with_source(optimizer, stream, [&](auto& source, auto on) {
    required(rate, "rate");
    source.set_rates([&](double first) { return rate(context, first); }, on);
  });
}

int shardlib_optimizer_use_scaler(shardlib_optimizer optimizer, shardlib_scaler const* scaler) {
  return use_scaler(optimizer, scaler);
}

int shardlib_step_together(shardlib_optimizer const* optimizers, size_t count,
                           shardlib_clip const* clip, void* stream, shardlib_step_report* report) {
  return with_optimizers(optimizers, count, stream, [&](auto& all, auto on) {
    auto const pending = shardlib::step(all, clip_options(clip), on);
    if (report != nullptr) *report = c_report(pending.read());
  });
}

int shardlib_step(shardlib_optimizer optimizer, double max_norm, void* stream,
                  shardlib_step_report* report) {
  shardlib_clip const clip{max_norm, SHARDLIB_NORM_L2, 0, {}};
  return shardlib_step_together(&optimizer, 1, &clip, stream, report);
}

int shardlib_discard_together(shardlib_optimizer const* optimizers, size_t count, void* stream) {
  return with_optimizers(optimizers, count, stream,
                         [](auto& all, auto on) { shardlib::discard(all, on); });
}

int shardlib_discard(shardlib_optimizer optimizer, void* stream) {
  return shardlib_discard_together(&optimizer, 1, stream);
}

int shardlib_optimizer_destroy(shardlib_optimizer optimizer) { return destroy(optimizer); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
