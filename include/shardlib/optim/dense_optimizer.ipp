#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/optim/dense_optimizer.hpp>

namespace shardlib {
namespace detail {

/// Where a shard's rounding noise starts. It follows from the tensor's name and the element's place
/// in it, so that no way of cutting it into runs changes a bit.
inline std::uint32_t noise_position(Shard const& shard) {
  Index const first =
      shard.part.empty() ? 0 : shard.box.global_index(shard.tensor->shape, shard.part.begin);
  return static_cast<std::uint32_t>(hash_text(shard.tensor->name) +
                                    static_cast<std::uint64_t>(first));
}

}  // namespace detail

template <class Place>
void DenseOptimizer<Place>::set_up(detail::RuleInfo const& rule,
                                   detail::RuleKernels<Place>* kernels, DenseOptions const& options,
                                   detail::AnySchedule<Place> const& schedule) {
  kernels_ = &this->keep_object(std::shared_ptr<detail::RuleKernels<Place>>{kernels});
  this->source().require_dense("a dense optimizer");
  Group<Place> const& group = this->group();
  std::vector<Parameter> chosen;
  std::vector<Shard> masters;
  std::vector<detail::ShardToUpdate> shards;
  std::vector<detail::TensorToUpdate> updated;
  for (Parameter const& parameter : this->source().parameters()) {
    Shard const& master = parameter.master;
    if (options.only && !options.only(*master.tensor)) continue;
    if (updated.empty() || updated.back().tensor != master.tensor)
      updated.push_back({master.tensor, parameter.is_used});
    chosen.push_back(parameter);
    masters.push_back(master);
    detail::WeightArrays const weights{{master.data, master.dtype},
                                       {parameter.compute, parameter.compute_dtype},
                                       detail::noise_position(master),
                                       parameter.codes};
    shards.push_back({parameter, std::ssize(updated) - 1, weights, {}, options.state_dtype});
  }
  meter_ =
      &this->keep_object(std::make_shared<detail::GradientMeter<Place>>(group, std::move(chosen)));

  this->start(rule, updated, {options.lr, options.weight_decay}, options.groups, schedule, [&] {
    detail::require_state_dtype("state_dtype", options.state_dtype);
    return detail::concat("its state in ", options.state_dtype);
  });
  this->require_counted_once(this->source());

  // The state lies where the masters do, which is on the host if they are offloaded.
  Memory const memory = masters.empty() ? Place::memory : masters.front().memory;
  for (char const* const role : rule.state_names) {
    if (!rule.uses_state) break;
    std::vector<Shard> const state = this->mirror(masters, options.state_dtype, memory, role);
    this->list(state, role);
    for (std::size_t i = 0; i < shards.size(); ++i) shards[i].state.push_back(state[i].data);
  }
  kernels_->prepare(group, shards, std::ssize(updated), [&] {
    return this->mirror(masters, DType::float32, Place::memory, "direction");
  });
  group.synchronize(group.stream());
}

template <class Place>
detail::ExactSum* DenseOptimizer<Place>::measure(Norm norm, StreamRef<Place> stream) {
  return meter_->measure(norm, stream);
}

template <class Place>
std::span<Parameter const> DenseOptimizer<Place>::dense_parameters() const {
  return meter_->parameters();
}

template <class Place>
void DenseOptimizer<Place>::update(StreamRef<Place> stream) {
  kernels_->update(this->planning(), stream);
}

}  // namespace shardlib
