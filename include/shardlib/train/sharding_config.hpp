#pragma once

#include <shardlib/fsdp/options.hpp>
#include <shardlib/fsdp/wrap.hpp>
#include <shardlib/kernels/norm.hpp>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace shardlib {

/// Stands for `wrap::None`, `wrap::BySize` or `wrap::ByKind`.
enum class WrapKind : std::uint8_t { none, by_size, by_kind };

/// From an enumerator's name, in any letter case.
/// @throws UsageError that lists the valid names.
Strategy parse_strategy(std::string_view name);

/// From "l1", "l2" or "max", or from "1", "2" or "inf", in any letter case.
/// @throws UsageError that lists the valid names.
Norm parse_norm(std::string_view name);

/// The policies of a `FullySharded`, chosen at run time. It is also the wrap policy that it names.
struct ShardingConfig {
  /// Off, every rank holds the whole model, as under `no_shard`.
  bool use = true;
  /// What the engine computes in: float32, bfloat16 or float16.
  DType param_dtype = DType::float32;
  /// What gradients are reduced in, of the same three.
  DType reduce_dtype = DType::float32;
  /// It changes nothing on a CPU.
  bool cpu_offload = false;
  /// `by_kind` needs `block_classes`.
  WrapKind wrap = WrapKind::by_size;
  /// Kinds of mark, in any letter case. Under `by_size`, if there are any, only these become units.
  std::vector<std::string> block_classes{};
  /// Under `by_size`, the fewest elements that make a unit.
  Index min_num_params = wrap::BySize{}.min_elements;
  /// Given to the model, except that with `use` off the strategy is `no_shard`.
  ShardingOptions options{};

  /// From keys and values as a configuration file holds them. See docs/pytorch_fsdp.md.
  /// @throws UsageError that lists the valid keys, or a key's valid values.
  static ShardingConfig parse(std::map<std::string, std::string> const& entries);

  /// Whether a rank holds only a part of the model, given several ranks.
  [[nodiscard]] bool is_sharding() const { return use && options.strategy != Strategy::no_shard; }

  /// Those of the policy that `wrap` names.
  /// @throws UsageError if no module is of one of the `block_classes`.
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& model) const;

 private:
  /// The model's own spellings of `block_classes`.
  [[nodiscard]] std::vector<std::string> marked_kinds(ModelInfo const& model) const;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/sharding_config.ipp>
#endif
