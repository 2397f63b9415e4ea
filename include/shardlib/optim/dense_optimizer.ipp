#pragma once

#include <shardlib/optim/dense_optimizer.hpp>

namespace shardlib {

template <class Place>
void DenseOptimizer<Place>::set_up(detail::RuleInfo const& rule,
                                   detail::RuleKernels<Place>* kernels, DenseOptions const& options,
                                   detail::AnySchedule<Place> const& schedule) {
  kernels_ = &this->keep_object(std::shared_ptr<detail::RuleKernels<Place>>{kernels});
  this->source().require_dense("a dense optimizer");
  Group<Place> const& group = this->group();
  std::vector<Parameter> chosen;
  std::vector<Shard> masters;
  std::vector<detail::TensorToPlan> updated;
  for (Parameter const& parameter : this->source().parameters()) {
    Shard const& master = parameter.master;
    if (options.only && !options.only(*master.tensor)) continue;
    if (updated.empty() || updated.back().tensor != master.tensor)
      updated.push_back({master.tensor, parameter.is_used});
    chosen.push_back(parameter);
    masters.push_back(master);
  }
  meter_ = &this->keep_object(std::make_shared<detail::GradientMeter<Place>>(
      group, std::move(chosen), detail::stage_of<Place>(*this->source().status())));

  this->start(rule, updated, {options.lr, options.weight_decay}, options.groups, schedule, [&] {
    detail::require_state_dtype("state_dtype", options.state_dtype);
    return detail::concat("its state in ", options.state_dtype);
  });
  this->require_counted_once(this->source());

  // The state lies where the masters do, which is on the host if they are offloaded.
  Memory const memory = masters.empty() ? Place::memory : masters.front().memory;
  std::vector<Shard> state;
  for (char const* const role : rule.state_names) {
    if (!rule.uses_state) break;
    for (Shard const& shard : this->mirror(masters, options.state_dtype, memory, role))
      state.push_back(shard);
    this->list(std::span{state}.last(masters.size()), role);
  }
  auto const make_scratch = [&] {
    return this->mirror(masters, DType::float32, Place::memory, "direction");
  };
  kernels_->prepare(group, {meter_->parameters(),
                            {meter_->parameters(), options.state_dtype},
                            std::ssize(updated),
                            state,
                            *this->source().status(),
                            make_scratch});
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
