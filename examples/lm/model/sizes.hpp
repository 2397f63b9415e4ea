#pragma once

#include <shardlib/core/config.hpp>
#include <shardlib/core/dtype.hpp>

#include <map>
#include <optional>
#include <string>

namespace lm {

using sl::Index;

/// The kind of module that every model marks its blocks as.
inline constexpr char const* block_kind = "Block";
/// The axes of the mesh along which a model may be split.
inline constexpr char const* pipeline_axis = "pipeline";
inline constexpr char const* expert_axis = "expert";
inline constexpr char const* tensor_axis = "tensor";
/// A micro-batch's weight is its count of tokens, which a float holds exactly up to this.
inline constexpr Index max_micro_batch_tokens = Index{1} << 24;

/// The sizes that every model has.
struct Sizes {
  // Within these limits, no size of a tensor overflows.
  static constexpr int max_layers = 1 << 12;
  static constexpr int max_width = 1 << 14;
  static constexpr int max_positions = 1 << 16;
  static constexpr int max_vocabulary = 1 << 20;

  int vocabulary = 50257;
  int positions = 1024;
  int layers = 12;
  int heads = 12;
  int width = 768;
};

/// A model's settings that no tensor's shape shows, but for the heads: each as JSON, by its key.
using Arithmetic = std::map<std::string, std::string>;

/// What a config.json says of the run that writes it.
struct RunFacts {
  /// Of the weights.
  sl::DType dtype;
  /// Of a sample.
  int positions;
  /// A run with --init leaves the model's own rates.
  std::optional<double> dropout;
};

}  // namespace lm
