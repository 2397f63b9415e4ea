#pragma once

#include <shardlib/interop/c/sharded_model.hpp>
#include <shardlib/kernels/update.hpp>
#include <shardlib/optim/rules.hpp>

#include <algorithm>
#include <span>

// For a framework that keeps gradients and optimizer state by its own rules, as PyTorch does.

namespace shardlib::detail::c {

inline Parameter const& trained_parameter(Fsdp const& own, TensorId id) {
  std::string const& name = own.info[id].name;
  auto& model = *own.model;
  for (Parameter const& parameter :
       model.has_experts() ? model.parameters() : model.handle(model.unit_of(id)).parameters()) {
    if (parameter.master.tensor->name == name) return parameter;
  }
  throw UsageError(quote(name), " is not trained. Ask only for its SHARDLIB_VALUES.");
}

inline Shard shard_array(Fsdp const& own, TensorId id, int array) {
  enumerator(array, SHARDLIB_COMPUTE_COPY, "shardlib_shard_array");
  std::string const& name = own.info[id].name;
  if (own.model->local(id).parts.size() > 1) {
    throw UsageError(quote(name),
                     " is split in segments, so a rank may have several pieces of it. Take them "
                     "from the list that shardlib_fsdp_begin_access gives.");
  }
  Shard shard = *std::ranges::find_if(own.model->shards(),
                                      [&](Shard const& each) { return each.tensor->name == name; });
  if (array == SHARDLIB_VALUES) return shard;
  Parameter const& trained = trained_parameter(own, id);
  if (trained.codes.codec != BlockCodec::none)
    throw UsageError(quote(name), " has codes in place of a copy. Leave gather_codec zero.");
  if (trained.compute != nullptr) {
    shard.data = trained.compute;
    shard.dtype = trained.compute_dtype;
  }
  return shard;
}

/// An update whose plan travels with the launch, since the host has made it.
struct AdamWPass {
  Update<rules::AdamW> update;
  rules::AdamW::Coefficients coefficients;
  float const* gradient_scale;

  [[nodiscard]] SHARDLIB_INLINE UpdatePlan<rules::AdamW::Coefficients> plan() const {
    return {false, gradient_scale == nullptr ? 1 : *gradient_scale, coefficients};
  }

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return update.is_aligned() && are_aligned(update.state[0], update.state[1]);
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    auto const own_plan = plan();
    Update<rules::AdamW> planned = update;
    planned.plan = &own_plan;
    planned.apply<Pack>(i);
  }

  [[nodiscard]] bool is_usual() const {
    FloatArray const copy = update.weights.compute;
    return copy.data == nullptr || copy.dtype == DType::bfloat16;
  }

  template <class Pack>
  __attribute__((always_inline)) void apply_usual(Index begin, Index end) const {
    auto const own_plan = plan();
    Update<rules::AdamW> planned = update;
    planned.plan = &own_plan;
    planned.apply_usual<Pack>(begin, end);
  }
};

inline AdamWPass pass_over(shardlib_adamw_piece const& piece) {
  rules::AdamW const rule{piece.beta1, piece.beta2, piece.eps};
  understood(piece, "pieces[i]");
  rule.validate(piece.weight_decay);
  if (piece.count < 0 || piece.update < 1) {
    throw UsageError("a piece has ", piece.count, " elements and is at update ", piece.update,
                     ". Count elements from 0, and updates from 1.");
  }
  auto const array = [&](auto* first, char const* name) {
    return const_cast<float*>(list_of(first, static_cast<std::size_t>(piece.count), name).data());
  };
  DType const copy_dtype = visit_training_type(dtype_named(piece.copy_dtype), "copy_dtype",
                                               [](auto zero) { return dtype_of<decltype(zero)>; });
  AdamWPass pass{
      {}, rule.coefficients({piece.lr, piece.weight_decay, piece.update}), piece.gradient_scale};
  pass.update.weights.master.data = array(piece.weights, "weights");
  pass.update.weights.compute = FloatArray{piece.copy, copy_dtype};
  pass.update.gradient.data = array(piece.gradient, "gradient");
  pass.update.state[0] = array(piece.exp_avg, "exp_avg");
  pass.update.state[1] = array(piece.exp_avg_sq, "exp_avg_sq");
  return pass;
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_fsdp_shard_to_dlpack(shardlib_fsdp fsdp, size_t id, int array, shardlib_shard* shard,
                                  DLManagedTensor** tensor) {
  return guarded([&] {
    auto const owner = object_of(fsdp);
    required(shard, "shard");
    required(tensor, "tensor");
    Shard const own = shard_array(*owner, {id}, array);
    DLDevice const device = own.memory == Memory::device ? owner->device : dlpack_device<Cpu>();
    *tensor = lend({own.data, Shape{own.part.size()}, own.dtype}, device, owner);
    *shard = *std::ranges::find(owner->listed, own.tensor->name.c_str(), &shardlib_shard::name);
    shard->data = own.data;
    shard->dtype = static_cast<int>(own.dtype);
  });
}

int shardlib_fsdp_free_gradient_shards(shardlib_fsdp fsdp) {
  return with(fsdp, [](Fsdp& own) { own.model->free_gradient_shards(); });
}

int shardlib_fsdp_gradient_slice(shardlib_fsdp fsdp, size_t id, int64_t* size, int64_t* offset) {
  return with(fsdp, [&](Fsdp& own) {
    Shard const& master = trained_parameter(own, {id}).master;
    FlatSlices const& slices = own.model->handle(own.model->unit_of({id}));
    required(size, "size");
    *required(offset, "offset") = slices.offset_of(master);
    *size = slices.layout().slice_size();
  });
}

int shardlib_fsdp_finish_backward_into(shardlib_fsdp fsdp, size_t unit, void* slice, int adds,
                                       void* stream) {
  return with(fsdp, [&](Fsdp& own) { own.finish_backward_into({unit}, slice, adds != 0, stream); });
}

int shardlib_fsdp_end_access(shardlib_fsdp fsdp, int written, void* stream) {
  return with_source(fsdp, stream, [&](auto& model, auto on) {
    enumerator(written, SHARDLIB_WROTE_VALUES, "shardlib_written");
    if (!model.status()->has_outside_gradients)
      throw UsageError("the model has its own gradient shards. Call shardlib_fsdp_end_write.");
    model.clear_gradients(on);
    if (written == SHARDLIB_WROTE_VALUES) model.end_write(on);
    if (written == SHARDLIB_WROTE_VALUES_AND_COPIES) model.end_update(on);
    model.status()->access = SourceStatus::Access::none;
  });
}

int shardlib_adamw_update(shardlib_group group, shardlib_adamw_piece const* pieces, size_t count,
                          void* stream) {
  return with(group, [&](Group<Place> const& on) {
    std::span const all = list_of(pieces, count, "pieces");
    std::ranges::for_each(all, pass_over);  // so that a bad piece is found before any is written
    CallStream const ordered{on, stream};
    for (shardlib_adamw_piece const& piece : all)
      shardlib::for_each_pack(ordered.get(), piece.count, pass_over(piece));
  });
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
