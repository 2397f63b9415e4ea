#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/train/sharding_config.hpp>

#include <memory>
#include <utility>

namespace shardlib {

/// Collective. Makes the `FullySharded` that a configuration names, for an engine that computes in
/// `Param`. `world` is a `Group` or a `Mesh`.
/// @throws UsageError if `Param` is not the configuration's `param_dtype`.
template <class Param, class Place, template <class> class Ranks, class... Inits>
std::unique_ptr<ShardedModel<Param, Place>> make_sharded(Ranks<Place> const& world,
                                                         Model<Inits...> const& model,
                                                         ShardingConfig const& config) {
  using Made = std::unique_ptr<ShardedModel<Param, Place>>;
  if (config.param_dtype != dtype_of<Param>) {
    throw UsageError("param_dtype is ", config.param_dtype, ", but the engine computes in ",
                     dtype_of<Param>, ". Make them match.");
  }
  ShardingOptions options = config.options;
  if (!config.use) {
    options.strategy = Strategy::no_shard;
    options.shard_ranks = 0;
  }
  Made made = detail::with_training_type(config.reduce_dtype, [&](auto reduce) -> Made {
    using Precision = MixedPrecision<Param, decltype(reduce)>;
    if constexpr (Place::memory == Memory::device) {
      using Offloaded = FullySharded<Precision, Place, typename Place::Host>;
      if (config.cpu_offload) return std::make_unique<Offloaded>(world, model, config, options);
    }
    return std::make_unique<FullySharded<Precision, Place>>(world, model, config, options);
  });
  made->view().kind = config.state_dict_type;
  return made;
}

/// Collective. Makes the model that a configuration names, and returns the result of
/// `body(ShardedModel<Param, Place>&)`. The body is compiled for float, bf16 and fp16.
template <class Place, template <class> class Ranks, class... Inits, class Body>
auto with_sharded(Ranks<Place> const& world, Model<Inits...> const& model,
                  ShardingConfig const& config, Body&& body) {
  return detail::with_training_type(config.param_dtype, [&](auto param) {
    return body(*make_sharded<decltype(param)>(world, model, config));
  });
}

}  // namespace shardlib
