#pragma once

#include <shardlib/kernels/update.hpp>
#include <shardlib/tensor/shard.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// Elements of one tensor that follow each other in every array, so that one task of a kernel has
/// them. They may be several shards, or some of one.
struct ParameterRun {
  /// The position of the parameter that it starts in, and how far into that it starts.
  std::size_t parameter;
  Index skipped;
  Index count;
  /// How many tensors come before its own.
  Index tensor;
  WeightArrays weights;
  FloatArray gradient;

  /// Its place in a list that `OwnState::mirror` has made of the masters.
  [[nodiscard]] void* in(std::span<Shard const> mirrored) const {
    return advance(mirrored[parameter].data, skipped, mirrored[parameter].dtype);
  }
};

/// The longest runs that make up some parameters. None is empty.
std::vector<ParameterRun> runs_of(std::span<Parameter const> parameters);

/// The runs of an optimizer's update.
struct UpdateRuns {
  UpdateRuns(std::span<Parameter const> parameters, DType state_dtype);

  /// Rounding noise follows from a tensor's name and an element's place in it, so that no layout
  /// changes a bit. Where anything is rounded so, each row of a box of columns is a run of its own.
  std::vector<ParameterRun> tasks;
  /// If that cuts blocks of codes, the tasks have no codes, and these runs are encoded after them.
  std::vector<ParameterRun> encoded_later;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/parameter_runs.ipp>
#endif
