#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/kernels/norm.hpp>
#include <shardlib/train/setting.hpp>

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace shardlib {

/// Stands for `wrap::None`, `wrap::BySize` or `wrap::ByKind`.
enum class WrapKind : std::uint8_t { none, by_size, by_kind };

/// From an enumerator's name, in any letter case.
/// @throws UsageError that lists the valid names.
inline Strategy parse_strategy(std::string_view name) {
  return detail::Setting{"sharding_strategy", name}.choice<Strategy>(
      {{"full_shard", Strategy::full_shard},
       {"shard_grad_op", Strategy::shard_grad_op},
       {"no_shard", Strategy::no_shard},
       {"hybrid_shard", Strategy::hybrid_shard}});
}

/// From "l1", "l2" or "max", or from "1", "2" or "inf", in any letter case.
/// @throws UsageError that lists the valid names.
inline Norm parse_norm(std::string_view name) {
  return detail::Setting{"the norm", name}.choice<Norm>({{"l1 p1 p1_norm 1", Norm::l1},
                                                         {"l2 p2 p2_norm 2", Norm::l2},
                                                         {"max max_norm inf", Norm::max}});
}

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
  [[nodiscard]] std::vector<UnitSpec> units(ModelInfo const& model) const {
    if (wrap == WrapKind::none) return {};
    std::vector<std::string> const kinds = marked_kinds(model);
    if (wrap == WrapKind::by_kind) return wrap::ByKind{kinds}.units(model);
    return wrap::BySize{.min_elements = min_num_params, .only = kinds}.units(model);
  }

 private:
  /// The model's own spellings of `block_classes`.
  [[nodiscard]] std::vector<std::string> marked_kinds(ModelInfo const& model) const {
    std::set<std::string> known;
    for (ModelInfo::Mark const& mark : model.marks()) known.insert(mark.kind);
    auto const plain = [](std::string_view name) {
      return detail::lower_case(name.substr(name.rfind('.') + 1));
    };
    std::vector<std::string> kinds;
    for (std::string const& wanted : block_classes) {
      std::size_t const before = kinds.size();
      std::ranges::copy_if(known, std::back_inserter(kinds),
                           [&](auto const& kind) { return plain(kind) == plain(wanted); });
      if (kinds.size() > before) continue;
      throw UsageError("block_classes has ", detail::quote(wanted),
                       ", but no module is of that kind. ",
                       known.empty() ? "Call Model::mark for each."
                                     : "Use some of " + printable(detail::join(known)) + '.');
    }
    return kinds;
  }
};

namespace detail {

class ConfigParser {
 public:
  explicit ConfigParser(std::map<std::string, std::string> const& entries) {
    for (auto const& [key, text] : entries) {
      std::string const name = Setting::plain(key);
      if (std::ranges::count(keys, name) == 0) {
        throw UsageError("there is no sharding option ", quote(key), ". Use one of ", join(keys),
                         '.');
      }
      if (given_.emplace(name, text).second) continue;
      throw UsageError("the option ", name, " is given twice. Keep one.");
    }
  }

  [[nodiscard]] ShardingConfig parse() const {
    ShardingConfig config;
    if (auto const use = find("use")) config.use = use->flag();
    if (auto const offload = find("cpu_offload")) config.cpu_offload = offload->flag();
    parse_precision(config);
    parse_wrapping(config);
    parse_options(config.options);
    parse_savings(config.options);

    return config;
  }

 private:
  // clang-format off
  static constexpr std::array<std::string_view, 24> keys{
      "use", "sharding_strategy", "shard_ranks", "param_dtype", "reduce_dtype", "buffer_dtype",
      "mixed_precision_policy", "use_amp", "per_block", "block_classes", "auto_wrap_policy",
      "min_num_params", "cpu_offload", "backward_prefetch", "forward_prefetch", "limit_all_gathers",
      "sync_module_states", "use_orig_params", "master_dtype", "gradient_dtype", "gather_codec",
      "gradient_codec", "ranks_per_host", "host_copy"};
  // clang-format on

  /// A null leaves the default, except where PyTorch gives `None` a meaning.
  [[nodiscard]] std::optional<Setting> find(char const* key, bool takes_null = false) const {
    auto const found = given_.find(key);
    if (found == given_.end()) return std::nullopt;
    Setting const setting{key, found->second};
    return setting.is_null() && !takes_null ? std::nullopt : std::optional{setting};
  }

  static DType dtype_in(Setting const& setting) {
    return setting.choice<DType>({{"float32 fp32 float", DType::float32},
                                  {"bfloat16 bf16", DType::bfloat16},
                                  {"float16 fp16 half", DType::float16}});
  }

  /// The policy sets all three dtypes, and each one's own key then counts over it.
  void parse_precision(ShardingConfig& config) const {
    auto const amp = find("use_amp");
    for (auto const& [key, dtype] : {std::pair{"param_dtype", &config.param_dtype},
                                     std::pair{"reduce_dtype", &config.reduce_dtype},
                                     std::pair{"buffer_dtype", &config.options.buffer_dtype}}) {
      if (auto const policy = find("mixed_precision_policy")) *dtype = dtype_in(*policy);
      if (auto const own = find(key)) *dtype = dtype_in(*own);
      if (amp && !amp->flag()) *dtype = DType::float32;
    }
  }

  void parse_wrapping(ShardingConfig& config) const {
    if (auto const classes = find("block_classes")) config.block_classes = classes->list();
    if (auto const least = find("min_num_params"))
      config.min_num_params = least->count(1, Shape::max_elements);
    auto const per_block = find("per_block");
    bool const is_per_block =
        per_block ? per_block->flag() : !config.block_classes.empty() && !find("min_num_params");
    config.wrap = is_per_block                           ? WrapKind::by_kind
                  : per_block && !find("min_num_params") ? WrapKind::none
                                                         : WrapKind::by_size;
    if (auto const policy = find("auto_wrap_policy", true)) {
      config.wrap = policy->choice<WrapKind>(
          {{"size size_based size_based_auto_wrap_policy", WrapKind::by_size},
           {"transformer block transformer_auto_wrap_policy", WrapKind::by_kind},
           {"none", WrapKind::none}});
      if (per_block && is_per_block != (config.wrap == WrapKind::by_kind)) {
        throw UsageError("per_block contradicts auto_wrap_policy. Give one of the two.");
      }
    }
    if (config.wrap != WrapKind::by_kind || !config.block_classes.empty()) return;
    throw UsageError(
        "wrapping by block needs block_classes. Give the kinds that Model::mark was given.");
  }

  void parse_options(ShardingOptions& options) const {
    constexpr Index most = 1 << 20;
    if (auto const strategy = find("sharding_strategy"))
      options.strategy = parse_strategy(strategy->text());
    if (auto const ranks = find("shard_ranks"))
      options.shard_ranks = static_cast<int>(ranks->count(0, most));
    if (auto const ahead = find("forward_prefetch")) options.forward_prefetch = ahead->flag();
    if (auto const syncs = find("sync_module_states")) options.sync_module_states = syncs->flag();
    if (auto const ignored = find("use_orig_params")) static_cast<void>(ignored->flag());
    if (auto const prefetch = find("backward_prefetch", true)) {
      options.backward_prefetch = prefetch->choice<BackwardPrefetch>(
          {{"before backward_pre pre true", BackwardPrefetch::before},
           {"after backward_post post", BackwardPrefetch::after},
           {"off none false", BackwardPrefetch::off}});
    }
    if (auto const limit = find("limit_all_gathers")) {
      // A pool always has a size, so "no limit" is one that prefetching never fills.
      options.limit_all_gathers = limit->is_number() ? static_cast<int>(limit->count(1, most))
                                  : limit->flag()    ? 2
                                                     : 4;
    }
  }

  void parse_savings(ShardingOptions& options) const {
    auto const codec_in = [](Setting const& setting) {
      return setting.choice<BlockCodec>({{"none off", BlockCodec::none},
                                         {"int8", BlockCodec::int8},
                                         {"fp8", BlockCodec::fp8},
                                         {"int4", BlockCodec::int4}});
    };
    if (auto const dtype = find("master_dtype")) options.master_dtype = dtype_in(*dtype);
    if (auto const dtype = find("gradient_dtype")) options.gradient_dtype = dtype_in(*dtype);
    if (auto const codec = find("gather_codec")) options.gather_codec = codec_in(*codec);
    if (auto const codec = find("gradient_codec")) options.gradient_codec = codec_in(*codec);
    if (auto const ranks = find("ranks_per_host"))
      options.ranks_per_host = static_cast<int>(ranks->count(0, 1 << 20));
    if (auto const keeps = find("host_copy")) options.host_copy = keeps->flag();
  }

  std::map<std::string, std::string> given_;
};

}  // namespace detail

inline ShardingConfig ShardingConfig::parse(std::map<std::string, std::string> const& entries) {
  return detail::ConfigParser{entries}.parse();
}

/// Collective. The `FullySharded` that a configuration names, for an engine of one weight type.
/// @throws UsageError if `Param` is not its `param_dtype`.
template <class Param, class Place, class... Inits>
std::unique_ptr<ShardedModel<Param, Place>> make_sharded(Group<Place> const& world,
                                                         Model<Inits...> const& model,
                                                         ShardingConfig const& config) {
  using Made = std::unique_ptr<ShardedModel<Param, Place>>;
  if (config.param_dtype != dtype_of<Param>) {
    throw UsageError("param_dtype is ", config.param_dtype, ", but the engine computes in ",
                     dtype_of<Param>, ". Make them match.");
  }
  ShardingOptions options = config.options;
  if (!config.use)
    std::tie(options.strategy, options.shard_ranks) = std::pair{Strategy::no_shard, 0};
  return detail::with_training_type(config.reduce_dtype, [&](auto reduce) -> Made {
    using Precision = MixedPrecision<Param, decltype(reduce)>;
    if constexpr (Place::memory == Memory::device) {
      using Offloaded = FullySharded<Precision, Place, typename Place::Host>;
      if (config.cpu_offload) return std::make_unique<Offloaded>(world, model, config, options);
    }
    return std::make_unique<FullySharded<Precision, Place>>(world, model, config, options);
  });
}

/// Collective. Calls `body(ShardedModel<Param, Place>&)`, which is compiled for float, bf16 and
/// fp16, and returns what that does.
template <class Place, class... Inits, class Body>
auto with_sharded(Group<Place> const& world, Model<Inits...> const& model,
                  ShardingConfig const& config, Body&& body) {
  return detail::with_training_type(config.param_dtype, [&](auto param) {
    return body(*make_sharded<decltype(param)>(world, model, config));
  });
}

}  // namespace shardlib
