#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/interop/c/groups.hpp>
#include <shardlib/interop/c/models.hpp>

#include <vector>

namespace shardlib::detail::c {

static_assert(SHARDLIB_HYBRID_SHARD == static_cast<int>(Strategy::hybrid_shard));
static_assert(SHARDLIB_BACKWARD == static_cast<int>(Pass::backward));

inline Policies<Place> policies_for(int param_dtype) {
  DType const dtype = enumerator(param_dtype, DType::boolean, "shardlib_dtype");
  if (dtype == DType::float32) return Policies<Place>::of<FullPrecision, Place>();
  if (dtype == DType::bfloat16) return Policies<Place>::of<MixedPrecision<bf16, float>, Place>();
  throw UsageError("the C interface cannot train in ", dtype, ". Use float32 or bfloat16.");
}

inline ShardingOptions sharding_options(shardlib_fsdp_options const& given,
                                        ModelInfo const& model) {
  ShardingOptions options{
      .strategy = enumerator(given.strategy, Strategy::hybrid_shard, "shardlib_strategy"),
      .shard_ranks = given.shard_ranks,
      .seed = given.seed,
      .overwrites_gradients = given.overwrites_gradients != 0,
      .gives_sums = given.gives_sums != 0,
      .check_access = given.check_access != 0};
  if (given.limit_all_gathers != 0) options.limit_all_gathers = given.limit_all_gathers;
  if (given.initial_values == nullptr) return options;
  options.initial_values = [given, &model](TensorInfo const& tensor, Range range,
                                           std::span<float> values) {
    std::size_t const id = model.find(tensor.name).value_or(TensorId{}).index;
    int const status =
        given.initial_values(given.context, id, range.begin, range.size(), values.data());
    if (status != 0)
      throw UsageError("initial_values returned ", status, " for ", quote(tensor.name), '.');
  };
  return options;
}

/// A sharded model whose dtype is a value. It remembers what is lent, since C asks for one tensor
/// at a time.
template <>
struct Object<shardlib_fsdp> : ShardedModelBase<Place> {
  static constexpr std::string_view name = "shardlib_fsdp";

  Object(Group<Place> const& world, Object<shardlib_model> const& model,
         Policies<Place> const& policies, ShardingOptions const& options)
      : ShardedModelBase<Place>{world,    model,   UnitsOf<wrap::ByName>{model.units, model},
                                policies, options, InitsOf<Place>{model, world.stream()}},
        loans_(unit_count()) {}

  void acquire(Unit unit, Pass pass, void* stream) {
    Gathered const gathered = acquire_weights(unit, pass, CallStream{group(), stream}.get());
    loans_[unit.index].weights = gathered;
    ++loans_[unit.index].weight_holds;
  }

  void end_acquire(Unit unit, void* stream) {
    release(unit, CallStream{group(), stream}.get());
    --loans_[unit.index].weight_holds;
  }

  void acquire_gradients(Unit unit, void* stream) {
    void* const gradients = lend_gradients(unit, CallStream{group(), stream}.get());
    loans_[unit.index].gradients = gradients;
    ++loans_[unit.index].gradient_holds;
  }

  void end_gradients(Unit unit, void* stream) {
    finish_backward(unit, CallStream{group(), stream}.get());
    --loans_[unit.index].gradient_holds;
  }

  [[nodiscard]] AnyView weights(TensorId id) const {
    std::size_t const unit = unit_of(id).index;
    auto const* const trained = layout_of({unit}).find(id);
    auto const* const entry = trained != nullptr ? trained : frozen_layout_of({unit}).find(id);
    if (entry == nullptr) {
      TensorView<float> const whole = buffer<float>(id);
      return {whole.data(), whole.shape(), DType::float32};
    }
    Loan const& loan = loans_[unit];
    void const* const flat = trained != nullptr ? loan.weights.trained : loan.weights.frozen;
    return view_in(const_cast<void*>(flat), *entry, loan.weight_holds, "shardlib_fsdp_acquire");
  }

  [[nodiscard]] AnyView gradient(TensorId id) const {
    std::size_t const unit = unit_of(id).index;
    return view_in(loans_[unit].gradients, layout_of({unit})[id], loans_[unit].gradient_holds,
                   "shardlib_fsdp_acquire_gradients");
  }

  DLDevice device = dlpack_device<Place>();

 private:
  struct Loan {
    Gathered weights;
    void* gradients;
    int weight_holds;
    int gradient_holds;
  };

  AnyView view_in(void* flat, FlatLayout::Entry const& entry, int holds, char const* remedy) const {
    if (holds > 0)
      return {advance(flat, entry.range.begin, param_dtype()), entry.info.shape, param_dtype()};
    throw UsageError(quote(entry.info.name), " is not whole now. Call ", remedy, " for unit ",
                     unit_of(entry.id).index, " first.");
  }

  std::vector<Loan> loans_;
};

using Fsdp = Object<shardlib_fsdp>;

inline int lend_tensor(shardlib_fsdp fsdp, AnyView (Fsdp::*view_of)(TensorId) const, size_t id,
                       DLManagedTensor** tensor) {
  return guarded([&] {
    auto const owner = object_of(fsdp);
    required(tensor, "tensor");
    *tensor = lend(((*owner).*view_of)({id}), owner->device, owner);
  });
}

inline Pass pass_from(int pass) { return enumerator(pass, Pass::backward, "shardlib_pass"); }

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_fsdp_create(shardlib_group group, shardlib_model model,
                         shardlib_fsdp_options const* options, shardlib_fsdp* fsdp) {
  return with(group, [&](Group<Place> const& world) {
    std::shared_ptr<Object<shardlib_model>> tensors;
    Policies<Place> policies{};
    ShardingOptions checked;
    world.host().together("the set-up of FullySharded", [&] {
      tensors = object_of(model);
      required(fsdp, "fsdp");
      shardlib_fsdp_options const given = or_zeros(options);
      policies = policies_for(given.param_dtype);
      checked = sharding_options(given, *tensors);
    });
    create(*fsdp, world, *tensors, policies, checked);
  });
}

int shardlib_fsdp_unit_of(shardlib_fsdp fsdp, size_t id, size_t* unit) {
  return with(fsdp, [&](Fsdp& model) { *required(unit, "unit") = model.unit_of({id}).index; });
}

int shardlib_fsdp_acquire(shardlib_fsdp fsdp, size_t unit, int pass, void* stream) {
  return with(fsdp, [&](Fsdp& model) { model.acquire({unit}, pass_from(pass), stream); });
}

int shardlib_fsdp_release(shardlib_fsdp fsdp, size_t unit, void* stream) {
  return with(fsdp, [&](Fsdp& model) { model.end_acquire({unit}, stream); });
}

int shardlib_fsdp_begin_backward_pass(shardlib_fsdp fsdp, float weight, float const* loss,
                                      void* stream) {
  return with(fsdp, [&](Fsdp& model) {
    model.begin_backward_pass({weight, loss}, CallStream{model.group(), stream}.get());
  });
}

int shardlib_fsdp_acquire_gradients(shardlib_fsdp fsdp, size_t unit, void* stream) {
  return with(fsdp, [&](Fsdp& model) { model.acquire_gradients({unit}, stream); });
}

int shardlib_fsdp_mark_unused(shardlib_fsdp fsdp, size_t id, void* stream) {
  return with(
      fsdp, [&](Fsdp& model) { model.mark_unused({id}, CallStream{model.group(), stream}.get()); });
}

int shardlib_fsdp_finish_backward(shardlib_fsdp fsdp, size_t unit, void* stream) {
  return with(fsdp, [&](Fsdp& model) { model.end_gradients({unit}, stream); });
}

int shardlib_fsdp_idle(shardlib_fsdp fsdp, int pass, void* stream) {
  return with(fsdp, [&](Fsdp& model) {
    model.idle(pass_from(pass), CallStream{model.group(), stream}.get());
  });
}

int shardlib_fsdp_weights(shardlib_fsdp fsdp, size_t id, void** data) {
  return with(fsdp, [&](Fsdp& model) { *required(data, "data") = model.weights({id}).data; });
}

int shardlib_fsdp_gradient(shardlib_fsdp fsdp, size_t id, void** data) {
  return with(fsdp, [&](Fsdp& model) { *required(data, "data") = model.gradient({id}).data; });
}

int shardlib_fsdp_weights_to_dlpack(shardlib_fsdp fsdp, size_t id, DLManagedTensor** tensor) {
  return lend_tensor(fsdp, &Fsdp::weights, id, tensor);
}

int shardlib_fsdp_gradient_to_dlpack(shardlib_fsdp fsdp, size_t id, DLManagedTensor** tensor) {
  return lend_tensor(fsdp, &Fsdp::gradient, id, tensor);
}

int shardlib_fsdp_destroy(shardlib_fsdp fsdp) { return destroy(fsdp); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
