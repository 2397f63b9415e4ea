#pragma once

#include <shardlib/optim/muon.hpp>
#include <shardlib/optim/whole_matrices.hpp>

#include <memory>
#include <span>

namespace shardlib::detail {

template <class Place>
struct MuonOptimizer<Place>::Work {
  Work(Group<Place> const& group, std::vector<Shard> const& directions, Multiplier<Place> multiply,
       int iterations)
      : matrices{group, directions},
        orthogonalise{group, matrices.most_elements, matrices.longest_side, std::move(multiply),
                      iterations} {}

  WholeMatrices<Place> matrices;
  NewtonSchulz<Place> orthogonalise;
  TaskTable<Descend, Place> descents;
};

inline void require_runs_of_matrices(std::span<Shard const> shards) {
  for (TensorInfo const* last = nullptr; Shard const& shard : shards) {
    TensorInfo const& tensor = *shard.tensor;
    if (tensor.shape.ndim() != 2) {
      throw UsageError("Muon updates matrices, but ", quote(tensor.name), " has the shape ",
                       tensor.shape, ". Leave it to another optimizer, with `only`.");
    }
    bool const is_run =
        shard.part.empty() || run_length(shard.box, tensor.shape) == shard.box.numel();
    if (!is_run || std::exchange(last, &tensor) == &tensor) {
      throw UsageError("Muon needs a rank's part of ", quote(tensor.name),
                       " in one run. Cut it by rows.");
    }
  }
}

template <class Place>
MuonOptimizer<Place>::MuonOptimizer(ParameterRef<Place> const& source, Multiplier<Place> multiply,
                                    MuonOptions const& options, AnySchedule<Place> const& schedule)
    : MuonOptimizer::DenseOptimizer{
          source,
          options,
          {options.momentum, options.nesterov, options.iterations, options.matches_adamw},
          schedule} {
  Group<Place> const& group = this->group();
  group.host().together("the set-up of an optimizer", [&] {
    if (!multiply) throw UsageError("Muon has no matrix product. Give it the engine's.");
    require_runs_of_matrices(this->directions());
  });
  work_ = &this->keep_object(
      std::make_shared<Work>(group, this->directions(), std::move(multiply), options.iterations));
  for (std::size_t i = 0; i < this->directions().size(); ++i) {
    Parameter const& parameter = this->parameters()[i];
    work_->descents.add({{parameter.master.data, parameter.master.dtype},
                         {parameter.compute, parameter.compute_dtype},
                         static_cast<float const*>(this->directions()[i].data),
                         this->rule().rate_factor(parameter.master.tensor->shape),
                         this->plans() + i,
                         noise_position(parameter.master),
                         parameter.codes},
                        parameter.master.part.size());
  }
  work_->descents.upload(group.stream(), group.allocator());
  group.synchronize(group.stream());
}

template <class Place>
void MuonOptimizer<Place>::update(StreamRef<Place> stream) {
  MuonOptimizer::DenseOptimizer::update(stream);
  work_->matrices.for_each(stream, [&](float* whole, Index rows, Index columns) {
    work_->orthogonalise(whole, rows, columns, stream);
  });
  this->write_masters(work_->descents.list(), stream);
}

}  // namespace shardlib::detail
