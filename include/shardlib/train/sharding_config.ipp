#pragma once

#include <shardlib/fsdp/option_table.hpp>
#include <shardlib/train/sharding_config.hpp>

#include <algorithm>
#include <charconv>
#include <iterator>
#include <optional>
#include <set>

namespace shardlib {
namespace detail {

inline std::string lower_case(std::string_view text) {
  std::string lower{text};
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

inline std::string_view unquoted(std::string_view text) {
  constexpr std::string_view around = " \t\r\n\"'";
  text.remove_prefix(std::min(text.find_first_not_of(around), text.size()));
  return text.substr(0, text.find_last_not_of(around) + 1);
}

/// A name in lower case and without Python's qualifiers, so "torch.BFloat16" gives "bfloat16".
inline std::string plain_name(std::string_view name) {
  return lower_case(name.substr(name.rfind('.') + 1));
}

/// One entry of a configuration. Each reader throws a `UsageError` that says what is valid.
struct Setting {
  [[nodiscard]] bool is_number() const { return text.find_first_of("-0123456789") == 0; }

  /// The position of the value among `names`.
  [[nodiscard]] std::size_t choice(std::vector<std::string_view> const& names) const {
    auto const found = std::find(names.begin(), names.end(), plain_name(text));
    if (found == names.end()) refuse("one of " + join(names));
    return static_cast<std::size_t>(found - names.begin());
  }

  [[nodiscard]] bool flag() const { return choice({"true", "false"}) == 0; }

  [[nodiscard]] DType dtype() const {
    // Both triples are in the order of `DType`.
    return static_cast<DType>(choice({"float32", "bfloat16", "float16", "fp32", "bf16", "fp16"}) %
                              3);
  }

  [[nodiscard]] Index count(Index low, Index high) const {
    Index value = 0;
    char const* const end = text.data() + text.size();
    auto const [stop, error] = std::from_chars(text.data(), end, value);
    if (error == std::errc{} && stop == end && low <= value && value <= high) return value;
    refuse(concat("a whole number from ", low, " to ", high, ", in digits"));
  }

  /// Names with commas between them.
  [[nodiscard]] std::vector<std::string> list() const {
    std::vector<std::string> names;
    for (std::size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
      end = std::min(text.find(',', begin), text.size());
      names.emplace_back(unquoted(std::string_view{text}.substr(begin, end - begin)));
    }
    return names;
  }

  [[noreturn]] void refuse(std::string const& valid) const {
    throw UsageError(key, " cannot be ", quote(text.substr(0, 80)), ". Use ", valid, '.');
  }

  std::string_view key;
  std::string text;
};

/// The entries of a configuration. The valid keys are those that the parser asks for.
class Settings {
 public:
  explicit Settings(std::map<std::string, std::string> const& entries) {
    for (auto const& [key, text] : entries) {
      if (left_.emplace(lower_case(unquoted(key)), unquoted(text)).second) continue;
      throw UsageError("the option ", quote(key), " is given twice. Keep one.");
    }
  }

  /// Removes and returns the entry with this key, if there is one.
  std::optional<Setting> take(std::string_view key) {
    if (std::find(asked_.begin(), asked_.end(), key) == asked_.end()) asked_.push_back(key);
    auto const found = left_.find(std::string{key});
    if (found == left_.end()) return std::nullopt;
    Setting setting{key, std::move(found->second)};
    left_.erase(found);
    return setting;
  }

  void require_all_taken() const {
    if (left_.empty()) return;
    throw UsageError("there is no sharding option ", quote(left_.begin()->first), ". Use one of ",
                     join(asked_), '.');
  }

 private:
  std::map<std::string, std::string> left_;
  std::vector<std::string_view> asked_;
};

/// Reads the keys that the table of options lists.
inline void read_options(Settings& settings, ShardingOptions& options) {
  constexpr Index most = 1 << 20;
  // PyTorch has a switch here. A pool always has a size, so "no limit" is one that prefetching
  // never fills.
  if (auto const limit = settings.take("limit_all_gathers")) {
    options.limit_all_gathers = limit->is_number() ? static_cast<int>(limit->count(1, most))
                                : limit->flag()    ? 2
                                                   : 4;
  }
  for_each_option(options, [&]<class T>(Option<T> const& option, T& field) {
    if (option.set_by == SetBy::code) return;
    auto const setting =
        settings.take(option.name == "strategy" ? "sharding_strategy" : option.name);
    if (!setting) return;
    if constexpr (std::is_same_v<T, bool>) {
      field = setting->flag();
    } else if constexpr (std::is_same_v<T, DType>) {
      field = setting->dtype();
    } else if constexpr (std::is_enum_v<T>) {
      std::vector<std::string_view> names;
      for (int value = 0; value <= static_cast<int>(last_choice(field)); ++value)
        names.push_back(to_string(static_cast<T>(value)));
      // PyTorch's own names follow, in the same order.
      if constexpr (std::is_same_v<T, BackwardPrefetch>)
        names.insert(names.end(), {"backward_pre", "backward_post", "none"});
      field = static_cast<T>(setting->choice(names) %
                             (static_cast<std::size_t>(last_choice(field)) + 1));
    } else {
      field = static_cast<T>(setting->count(0, most));
    }
  });
}

/// Reads the dtypes and the options. Each key counts over the more general ones before it.
inline void read_precision_and_options(Settings& settings, ShardingConfig& config) {
  auto const set_all = [&](DType dtype) {
    config.param_dtype = config.reduce_dtype = config.options.buffer_dtype = dtype;
  };
  auto const amp = settings.take("use_amp");
  if (amp && amp->flag()) config.param_dtype = DType::bfloat16;
  if (auto const policy = settings.take("mixed_precision_policy")) set_all(policy->dtype());
  if (auto const param = settings.take("param_dtype")) config.param_dtype = param->dtype();
  if (auto const reduce = settings.take("reduce_dtype")) config.reduce_dtype = reduce->dtype();
  read_options(settings, config.options);
  // The one exception is the switch that turns mixed precision off.
  if (amp && !amp->flag()) set_all(DType::float32);
}

inline void read_wrapping(Settings& settings, ShardingConfig& config) {
  auto const least = settings.take("min_num_params");
  auto const per_block = settings.take("per_block");
  if (least) config.min_num_params = least->count(1, Shape::max_elements);
  if (auto const classes = settings.take("block_classes")) config.block_classes = classes->list();
  bool const is_per_block = per_block ? per_block->flag() : !config.block_classes.empty() && !least;
  if (auto const policy = settings.take("auto_wrap_policy")) {
    config.wrap = static_cast<WrapKind>(policy->choice({"none", "size", "transformer"}));
    if (per_block && is_per_block != (config.wrap == WrapKind::by_kind))
      throw UsageError("per_block contradicts auto_wrap_policy. Give one of the two.");
  } else if (is_per_block) {
    config.wrap = WrapKind::by_kind;
  } else if (per_block && !least) {
    config.wrap = WrapKind::none;
  }
}

}  // namespace detail

SHARDLIB_BODY ShardingConfig
ShardingConfig::parse(std::map<std::string, std::string> const& entries) {
  detail::Settings settings{entries};
  ShardingConfig config;
  if (auto const shards = settings.take("use")) config.use = shards->flag();
  if (auto const offload = settings.take("cpu_offload")) config.cpu_offload = offload->flag();
  detail::read_precision_and_options(settings, config);
  if (auto const axes = settings.take("data_axes")) config.options.data_axes = axes->list();
  detail::read_wrapping(settings, config);
  if (auto const type = settings.take("state_dict_type")) {
    // Both triples are in the order of `ViewKind`.
    std::size_t const place = type->choice(
        {"sharded", "local", "full", "sharded_state_dict", "local_state_dict", "full_state_dict"});
    config.state_dict_type = static_cast<ViewKind>(place % 3);
  }
  // Tensors always keep their names and shapes, so either value of this key is honoured.
  if (auto const originals = settings.take("use_orig_params")) static_cast<void>(originals->flag());
  settings.require_all_taken();
  if (config.wrap != WrapKind::by_kind || !config.block_classes.empty()) return config;
  throw UsageError(
      "wrapping by block needs block_classes. Give the kinds that Model::mark was given.");
}

SHARDLIB_BODY std::vector<UnitSpec> ShardingConfig::units(ModelInfo const& model) const {
  if (wrap == WrapKind::none) return {};
  std::set<std::string> known;
  for (ModelInfo::Mark const& mark : model.marks()) known.insert(mark.kind);
  std::vector<std::string> kinds;  // the model's own spellings of `block_classes`
  for (std::string const& wanted : block_classes) {
    std::size_t const before = kinds.size();
    std::ranges::copy_if(known, std::back_inserter(kinds), [&](auto const& kind) {
      return detail::plain_name(kind) == detail::plain_name(wanted);
    });
    if (kinds.size() > before) continue;
    throw UsageError("block_classes has ", detail::quote(wanted),
                     ", but no module is of that kind. ",
                     known.empty() ? "Call Model::mark for each."
                                   : "Use some of " + printable(detail::join(known)) + '.');
  }
  if (wrap == WrapKind::by_kind) return wrap::ByKind{kinds}.units(model);
  return wrap::BySize{.min_elements = min_num_params, .only = kinds}.units(model);
}

}  // namespace shardlib
