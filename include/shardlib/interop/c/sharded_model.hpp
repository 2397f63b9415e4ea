#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/fsdp/option_table.hpp>
#include <shardlib/interop/c/models.hpp>
#include <shardlib/interop/c/shards.hpp>

#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace shardlib::detail::c {

static_assert(SHARDLIB_HYBRID_SHARD == static_cast<int>(Strategy::hybrid_shard));
static_assert(SHARDLIB_PREFETCH_OFF == static_cast<int>(BackwardPrefetch::off));
static_assert(SHARDLIB_CODEC_INT4 == static_cast<int>(BlockCodec::int4));

/// The result refers to `model`.
inline ShardingOptions sharding_options(shardlib_fsdp_options const& given,
                                        ModelInfo const& model) {
  ShardingOptions options;
  for_each_option(given, [&]<class T>(Option<T> const& option, auto value) {
    if constexpr (std::is_enum_v<T>) {
      if (value < 0 || value > static_cast<int>(last_choice(T{})))
        throw UsageError("options.", option.name, " cannot be ", value,
                         ". See c.h for its values.");
    }
    if constexpr (std::is_same_v<T, std::uint64_t>) {
      options.*option.member = value;  // any bits make a seed, even those of SHARDLIB_OFF
    } else {
      take(options.*option.member, value);
    }
  });
  for (char const* const axis :
       list_of(given.data_axes, given.data_axis_count, "options.data_axes"))
    options.data_axes.emplace_back(required(axis, "options.data_axes[i]"));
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

using AnyModel = std::unique_ptr<ShardedModelBase<Place>>;
using ModelMaker = AnyModel (*)(Mesh<Place> const&, Object<shardlib_model> const&,
                                ShardingOptions const&);

template <class Precision, class StatePlace>
AnyModel make_model(Mesh<Place> const& mesh, Object<shardlib_model> const& model,
                    ShardingOptions const& options) {
  Model<> const& tensors = model;
  return std::make_unique<FullySharded<Precision, Place, StatePlace>>(mesh, tensors, model.units,
                                                                      options);
}

/// Picks the `FullySharded` whose policies the options name.
inline ModelMaker maker_for(shardlib_fsdp_options const& given) {
  bool offloads = false;
  take(offloads, given.offload);
  return visit_training_type(dtype_named(given.param_dtype), "param_dtype", [&](auto param) {
    return visit_training_type(dtype_named(given.reduce_dtype), "reduce_dtype", [&](auto reduce) {
      using Precision = MixedPrecision<decltype(param), decltype(reduce)>;
      return offloads ? ModelMaker{make_model<Precision, HostPlace>}
                      : ModelMaker{make_model<Precision, Place>};
    });
  });
}

/// A sharded model whose dtypes are values. It remembers what is lent, since C asks for one tensor
/// at a time.
template <>
struct Object<shardlib_fsdp> {
  static constexpr std::string_view name = "shardlib_fsdp";

  Object(AnyModel made, ModelInfo const& declared, DType buffer_dtype)
      : model{std::move(made)},
        info{declared},
        tensors_(info.tensors().size()),
        units_(model->unit_count()) {
    for (TensorId id{0}; id.index != tensors_.size(); ++id.index) {
      LocalTensor const& local = model->local(id);
      for (LocalTensor::Part const& part : local.parts) {
        tensors_[id.index].parts.push_back(
            {part.box.offsets.begin(), part.box.sizes.begin(), part.has_copies, part.primary, {}});
      }
      AnyView& weights = tensors_[id.index].weights = {nullptr, local.shape, buffer_dtype};
      if (info.is_buffer(id)) {
        weights.data = visit_training_type(buffer_dtype, "buffer_dtype", [&](auto zero) -> void* {
          return model->buffer<decltype(zero)>(id).data();
        });
      } else {
        units_[model->unit_of(id).index].tensors.push_back(id);
      }
    }
  }

  [[nodiscard]] ShardedModelBase<Place>& source() const { return *model; }

  [[nodiscard]] shardlib_local_tensor local(TensorId id) const {
    LocalTensor const& own = model->local(id);
    std::span const parts = tensors_[id.index].parts;
    return {own.shape.begin(), own.shape.ndim(), own.joined_dim, parts.data(), parts.size(), {}};
  }

  void acquire(Unit unit, Pass pass, void* stream) {
    visit_typed([&](auto& typed) {
      auto const view = typed.acquire(unit, pass, CallStream{model->group(), stream}.get());
      for (TensorId const id : units_[unit.index].tensors) {
        tensors_[id.index].weights.data = const_cast<void*>(view.address_of(id));
        tensors_[id.index].weights.dtype = view.dtype_of(id);
      }
    });
    ++units_[unit.index].weight_holds;
  }

  void release(Unit unit, void* stream) {
    // A release that finds a write to the weights throws, but has still let go of them.
    if (unit.index < units_.size() && units_[unit.index].weight_holds > 0)
      --units_[unit.index].weight_holds;
    model->release(unit, CallStream{model->group(), stream}.get());
  }

  void acquire_gradients(Unit unit, void* stream) {
    visit_typed([&](auto& typed) {
      auto const view = typed.acquire_gradients(unit, CallStream{model->group(), stream}.get());
      for (TensorId const id : units_[unit.index].tensors) {
        if (view.has(id)) tensors_[id.index].gradient = view.address_of(id);
      }
    });
    ++units_[unit.index].gradient_holds;
  }

  void finish_backward(Unit unit, void* stream) {
    model->finish_backward(unit, CallStream{model->group(), stream}.get());
    --units_[unit.index].gradient_holds;
  }

  void finish_backward_into(Unit unit, void* slice, bool adds, void* stream) {
    model->finish_backward_into(unit, slice, adds, CallStream{model->group(), stream}.get());
    --units_[unit.index].gradient_holds;
  }

  [[nodiscard]] AnyView weights(TensorId id) const {
    int const holds = units_[model->unit_of(id).index].weight_holds;
    if (holds == 0 && !info.is_buffer(id)) refuse_absent(id, "shardlib_fsdp_acquire");
    return tensors_[id.index].weights;
  }

  [[nodiscard]] AnyView gradient(TensorId id) const {
    int const holds = units_[model->unit_of(id).index].gradient_holds;
    if (info.role_of(id) != TensorRole::trained) {
      throw UsageError(quote(info[id].name), info.is_buffer(id) ? " is a buffer" : " is frozen",
                       ", and has no gradient. Ask only for those of trained tensors.");
    }
    if (holds == 0) refuse_absent(id, "shardlib_fsdp_acquire_gradients");
    return {tensors_[id.index].gradient, tensors_[id.index].weights.shape, model->param_dtype()};
  }

  /// The end of `keep_gathered` frees what is lent, and cannot refuse.
  void require_no_weights_lent() const {
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      if (units_[unit].weight_holds > 0)
        throw UsageError("unit ", unit, " is still acquired. Release it first.");
    }
  }

  AnyModel model;
  ModelInfo info;
  std::vector<shardlib_shard> listed = c_shards(model->shards());
  DLDevice device = dlpack_device<Place>();
  /// What the DLPack tensors of gathered weights hold, outside `keep_gathered` and inside it.
  std::weak_ptr<void const> pool_borrowers;
  std::weak_ptr<void const> kept_borrowers;
  std::optional<Scope> no_sync;
  std::optional<Scope> keep_gathered;

 private:
  /// A tensor's addresses, which hold it only while its unit is lent.
  struct LentTensor {
    AnyView weights{};
    void* gradient = nullptr;
    std::vector<shardlib_local_part> parts;
  };

  struct LentUnit {
    std::vector<TensorId> tensors;
    int weight_holds = 0;
    int gradient_holds = 0;
  };

  template <class Visit>
  void visit_typed(Visit visit) const {
    visit_training_type(model->param_dtype(), "param_dtype", [&](auto zero) {
      visit(static_cast<ShardedModel<decltype(zero), Place>&>(*model));
    });
  }

  [[noreturn]] void refuse_absent(TensorId id, char const* remedy) const {
    throw UsageError(quote(info[id].name), " is not whole now. Call ", remedy, " for unit ",
                     model->unit_of(id).index, " first.");
  }

  std::vector<LentTensor> tensors_;
  std::vector<LentUnit> units_;
};

using Fsdp = Object<shardlib_fsdp>;

/// The arguments of a call that makes a sharded model.
class ModelRequest {
 public:
  /// Collective. If any rank's arguments are bad, every rank throws.
  ModelRequest(Group<Place> const& world, shardlib_model model,
               shardlib_fsdp_options const* options, shardlib_fsdp* result)
      : result_{result} {
    world.host().together("the set-up of FullySharded", [&] {
      tensors_ = object_of(model);
      required(result, "fsdp");
      shardlib_fsdp_options const given = or_zeros(options);
      maker_ = maker_for(given);
      options_ = sharding_options(given, *tensors_);
    });
  }

  /// Collective.
  void make(Mesh<Place> const& mesh) const {
    create(*result_, maker_(mesh, *tensors_, options_), *tensors_, options_.buffer_dtype);
  }

 private:
  shardlib_fsdp* result_;
  std::shared_ptr<Object<shardlib_model>> tensors_;
  ModelMaker maker_ = nullptr;
  ShardingOptions options_;
};

}  // namespace shardlib::detail::c
