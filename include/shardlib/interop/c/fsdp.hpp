#pragma once

#include <shardlib/interop/c/patterns.hpp>
#include <shardlib/interop/c/sharded_model.hpp>

#include <memory>
#include <optional>

namespace shardlib::detail::c {

static_assert(SHARDLIB_BACKWARD == static_cast<int>(Pass::backward));

/// What keeps a model alive for a DLPack tensor of its weights, and counts that as a borrower.
inline std::shared_ptr<void const> borrow(std::shared_ptr<Fsdp> const& owner, TensorId id) {
  if (owner->info.is_buffer(id)) return owner;
  auto& borrowers = owner->keep_gathered ? owner->kept_borrowers : owner->pool_borrowers;
  std::shared_ptr<void const> share = borrowers.lock();
  if (!share) borrowers = share = std::make_shared<std::shared_ptr<Fsdp>>(owner);
  return share;
}

inline void require_none(std::weak_ptr<void const> const& borrowers, char const* call) {
  if (borrowers.expired()) return;
  throw UsageError(call, " would free weights that a DLPack tensor holds. Call its deleter first.");
}

inline Pass pass_from(int pass) { return enumerator(pass, Pass::backward, "shardlib_pass"); }

inline void begin_scope(std::optional<Scope>& scope, char const* name, Callback<Scope()> begin) {
  if (scope) throw UsageError(name, " has begun already. End it first.");
  static_cast<void>(scope.emplace(begin()));
}

inline void end_scope(std::optional<Scope>& scope, char const* name) {
  if (!scope) throw UsageError(name, " has not begun. Pair each end with a beginning.");
  scope.reset();
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_fsdp_create(shardlib_group group, shardlib_model model,
                         shardlib_fsdp_options const* options, shardlib_fsdp* fsdp) {
  return with(group, [&](Group<Place> const& world) {
    ModelRequest const request{world, model, options, fsdp};
    request.make({world, MeshRoles::only_data(world.size()).axes});
  });
}

int shardlib_fsdp_unit_of(shardlib_fsdp fsdp, size_t id, size_t* unit) {
  return with(fsdp, [&](Fsdp& own) { *required(unit, "unit") = own.model->unit_of({id}).index; });
}

int shardlib_fsdp_prefetch(shardlib_fsdp fsdp, size_t unit) {
  return with(fsdp, [&](Fsdp& own) { own.model->prefetch({unit}); });
}

int shardlib_fsdp_acquire(shardlib_fsdp fsdp, size_t unit, int pass, void* stream) {
  return with(fsdp, [&](Fsdp& own) { own.acquire({unit}, pass_from(pass), stream); });
}

int shardlib_fsdp_release(shardlib_fsdp fsdp, size_t unit, void* stream) {
  return with(fsdp, [&](Fsdp& own) { own.release({unit}, stream); });
}

int shardlib_fsdp_begin_backward_pass(shardlib_fsdp fsdp, float weight, float const* loss,
                                      void* stream) {
  return with_source(fsdp, stream,
                     [&](auto& model, auto on) { model.begin_backward_pass({weight, loss}, on); });
}

int shardlib_fsdp_acquire_gradients(shardlib_fsdp fsdp, size_t unit, void* stream) {
  return with(fsdp, [&](Fsdp& own) { own.acquire_gradients({unit}, stream); });
}

int shardlib_fsdp_mark_unused(shardlib_fsdp fsdp, size_t id, void* stream) {
  return with_source(fsdp, stream, [&](auto& model, auto on) { model.mark_unused({id}, on); });
}

int shardlib_fsdp_finish_backward(shardlib_fsdp fsdp, size_t unit, void* stream) {
  return with(fsdp, [&](Fsdp& own) { own.finish_backward({unit}, stream); });
}

int shardlib_fsdp_idle(shardlib_fsdp fsdp, int pass, void* stream) {
  return with_source(fsdp, stream, [&](auto& model, auto on) { model.idle(pass_from(pass), on); });
}

int shardlib_fsdp_weights(shardlib_fsdp fsdp, size_t id, void** data) {
  return with(fsdp, [&](Fsdp& own) { *required(data, "data") = own.weights({id}).data; });
}

int shardlib_fsdp_gradient(shardlib_fsdp fsdp, size_t id, void** data) {
  return with(fsdp, [&](Fsdp& own) { *required(data, "data") = own.gradient({id}).data; });
}

int shardlib_fsdp_weights_to_dlpack(shardlib_fsdp fsdp, size_t id, DLManagedTensor** tensor) {
  return guarded([&] {
    auto const owner = object_of(fsdp);
    required(tensor, "tensor");
    *tensor = lend(owner->weights({id}), owner->device, borrow(owner, {id}));
  });
}

int shardlib_fsdp_gradient_to_dlpack(shardlib_fsdp fsdp, size_t id, DLManagedTensor** tensor) {
  return guarded([&] {
    auto const owner = object_of(fsdp);
    required(tensor, "tensor");
    *tensor = lend(owner->gradient({id}), owner->device, owner);
  });
}

int shardlib_fsdp_set_frozen(shardlib_fsdp fsdp, char const* patterns) {
  return with(fsdp, [&](Fsdp& own) {
    own.model->set_frozen(together(own.model->group(), "what is frozen", [&] {
      return optional_selector(patterns, own.model->shards());
    }));
  });
}

int shardlib_fsdp_begin_no_sync(shardlib_fsdp fsdp) {
  return with(fsdp, [](Fsdp& own) {
    begin_scope(own.no_sync, "no_sync", [&] { return own.model->no_sync(); });
  });
}

int shardlib_fsdp_end_no_sync(shardlib_fsdp fsdp) {
  return with(fsdp, [](Fsdp& own) { end_scope(own.no_sync, "no_sync"); });
}

int shardlib_fsdp_begin_keep_gathered(shardlib_fsdp fsdp) {
  return with(fsdp, [](Fsdp& own) {
    begin_scope(own.keep_gathered, "keep_gathered", [&] { return own.model->keep_gathered(); });
  });
}

int shardlib_fsdp_end_keep_gathered(shardlib_fsdp fsdp) {
  return with(fsdp, [](Fsdp& own) {
    own.require_no_weights_lent();
    require_none(own.kept_borrowers, "the end of keep_gathered");
    end_scope(own.keep_gathered, "keep_gathered");
  });
}

int shardlib_fsdp_purge(shardlib_fsdp fsdp) {
  return with(fsdp, [](Fsdp& own) {
    own.model->group().host().together("a purge",
                                       [&] { require_none(own.pool_borrowers, "a purge"); });
    own.model->purge();
  });
}

int shardlib_fsdp_begin_access(shardlib_fsdp fsdp, void* stream, shardlib_shard const** shards,
                               size_t* count) {
  return begin_access_to(fsdp, stream, shards, count);
}

int shardlib_fsdp_end_write(shardlib_fsdp fsdp, void* stream) {
  return with_source(fsdp, stream, [](auto& model, auto on) { model.end_write(on); });
}

int shardlib_fsdp_destroy(shardlib_fsdp fsdp) { return destroy(fsdp); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
