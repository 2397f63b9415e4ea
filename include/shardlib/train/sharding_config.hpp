#pragma once

#include <shardlib/fsdp/options.hpp>
#include <shardlib/fsdp/wrap.hpp>

#include <map>
#include <string>
#include <vector>

namespace shardlib {

/// Stands for `wrap::None`, `wrap::BySize` or `wrap::ByKind`.
enum class WrapKind : std::uint8_t { none, by_size, by_kind };

/// The policies of a `FullySharded`, chosen at run time. It is also the wrap policy that it names.
struct ShardingConfig {
  /// If this is off, every rank holds the whole model, as under `no_shard`.
  bool use = true;
  /// The dtype that the engine computes in: float32, bfloat16 or float16.
  DType param_dtype = DType::float32;
  /// The dtype that gradients are reduced in: one of the same three.
  DType reduce_dtype = DType::float32;
  /// Keep a GPU's shards and optimizer state in host memory. On a CPU it changes nothing.
  bool cpu_offload = false;
  /// The policy that cuts the model into units. `by_kind` needs `block_classes`.
  WrapKind wrap = WrapKind::by_size;
  /// Kinds of module, as `Model::mark` was given them but in any letter case. Under `by_size`, a
  /// list that is not empty limits which modules can become units.
  std::vector<std::string> block_classes{};
  /// Under `by_size`, the fewest elements that make a unit.
  Index min_num_params = wrap::BySize{}.min_elements;
  /// The model gets these, except that its strategy is `no_shard` if `use` is off.
  ShardingOptions options{};
  /// The view in which the model is saved and loaded, wherever the caller names none.
  ViewKind state_dict_type = ViewKind::sharded;

  /// Reads the keys and values of a configuration file. See docs/pytorch_fsdp.md.
  /// @throws UsageError that lists the valid keys, or a key's valid values.
  static ShardingConfig parse(std::map<std::string, std::string> const& entries);

  /// Whether a rank holds only a part of the model, given several ranks.
  [[nodiscard]] bool is_sharding() const { return use && options.strategy != Strategy::no_shard; }

  /// The units into which the policy that `wrap` names cuts a model.
  /// @throws UsageError if no module is of one of the `block_classes`.
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& model) const;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/sharding_config.ipp>
#endif
