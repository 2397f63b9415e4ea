#pragma once

#include <shardlib/checkpoint/steps/saved_adamw.hpp>
#include <shardlib/core/float16.hpp>
#include <shardlib/tensor/cast.hpp>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <vector>

namespace shardlib::detail {

inline constexpr std::string_view first_moment_suffix = ".exp_avg";

SHARDLIB_BODY SavedAdamW::SavedAdamW(TensorFiles const& files, std::string prefix,
                                     std::span<std::string const> names)
    : files_{&files}, prefix_{std::move(prefix)}, subject_{quote(files.path().native())} {
  std::string example;
  for (StoredTensor const& tensor : files.tensors()) {
    if (tensor.name.ends_with(first_moment_suffix) && !parameter_of(example)) example = tensor.name;
  }
  if (!parameter_of(example)) {
    throw FileError(subject_, " has no state of AdamW under ", quote(prefix_ + "state."), ". ",
                    example.empty() ? "Read its weights alone with `load`."
                                    : concat("Set `optimizer` to suit ", quote(example), '.'));
  }
  std::vector<std::string> keys;
  std::vector<std::string> saved_names;
  for (Index g = 0;; ++g) {
    std::string const group = concat(prefix_, "param_groups.", g, '.');
    if (text(group + "eps").empty()) break;
    for (Index i = 0; !text(concat(group, "params.", i)).empty(); ++i) {
      groups_.emplace(keys.emplace_back(text(concat(group, "params.", i))), group);
      std::string_view const name = text(concat(group, "param_names.", i));
      if (!name.empty()) saved_names.emplace_back(name);
    }
  }
  name_numbers(keys, names.empty() ? std::span<std::string const>{saved_names} : names);
}

SHARDLIB_BODY void SavedAdamW::name_numbers(std::span<std::string const> keys,
                                            std::span<std::string const> names) {
  auto const is_number = [](std::string const& key) {
    return key.find_first_not_of("0123456789") == std::string::npos;
  };
  if (keys.empty() || !std::ranges::all_of(keys, is_number)) return;
  constexpr std::string_view remedy =
      "Set `parameters` to their names, in the order in which PyTorch's optimizer was given "
      "them, group after group.";
  if (names.size() != keys.size()) {
    throw FileError(subject_, " knows the optimizer's ", keys.size(),
                    " parameters only by number, ", "as optimizer.state_dict() saves them",
                    names.empty() ? ". " : concat(", and there are ", names.size(), " names. "),
                    remedy);
  }
  for (std::size_t i = 0; i < keys.size(); ++i) {
    names_.emplace(keys[i], names[i]);
    if (numbers_.emplace(names[i], keys[i]).first->second == keys[i]) continue;
    throw FileError("two of the optimizer's parameters in ", subject_, " are both called ",
                    quote(names[i]), ". ", remedy);
  }
}

SHARDLIB_BODY std::string const& SavedAdamW::key_of(std::string const& parameter) const {
  return numbers_.empty() ? parameter : numbers_.at(parameter);
}

SHARDLIB_BODY std::string SavedAdamW::named(std::string const& stored) const {
  std::string const before = prefix_ + "state.";
  std::size_t const end = stored.find('.', before.size());
  if (!stored.starts_with(before) || end == std::string::npos) return stored;
  auto const name = names_.find(stored.substr(before.size(), end - before.size()));
  return name == names_.end() ? stored : concat(before, name->second, stored.substr(end));
}

SHARDLIB_BODY std::optional<std::string> SavedAdamW::parameter_of(std::string const& moment) const {
  std::string const before = prefix_ + "state.";
  std::size_t const around = before.size() + first_moment_suffix.size();
  if (moment.size() <= around || !moment.starts_with(before) ||
      !moment.ends_with(first_moment_suffix))
    return std::nullopt;
  std::string parameter = moment.substr(before.size(), moment.size() - around);
  if ((!numbers_.empty() && !numbers_.contains(parameter)) ||
      files_->find(concat(before, key_of(parameter), first_moment_suffix)) == nullptr)
    return std::nullopt;
  return parameter;
}

SHARDLIB_BODY Index SavedAdamW::steps_of(std::string const& parameter) const {
  std::string const name = concat(prefix_, "state.", key_of(parameter), ".step");
  double const steps = number(name);
  if (steps >= 0 && steps <= 0x1p53 && steps == std::floor(steps)) return static_cast<Index>(steps);
  throw FileError(quote(name), " in ", subject_, " is ", steps,
                  ", which is no count of steps. Use an earlier checkpoint.");
}

SHARDLIB_BODY void SavedAdamW::require_same_updates(
    std::string const& parameter, SourceStatus const& ours, TensorInfo const* tensor, Index steps,
    std::set<std::string, std::less<>> const& may_differ) const {
  // With `flatten_optimizer_state_dict`, each parameter has a group under its own name.
  auto const listed = groups_.find(key_of(parameter));
  std::string const group =
      listed != groups_.end() ? listed->second : concat(prefix_, "param_groups.", parameter, '.');
  auto const refuse_if = [&](bool holds, std::string_view how) {
    if (!holds) return;
    throw FileError(subject_, " has trained ", quote(parameter), " with ", how,
                    ", which this AdamW lacks. Read its weights alone with `load`.");
  };
  refuse_if(text(group + "amsgrad") == "true", "amsgrad");
  refuse_if(text(group + "maximize") == "true", "maximize");
  refuse_if(
      text(group + "decoupled_weight_decay") == "false" && number(group + "weight_decay") != 0,
      "the weight decay of Adam");

  std::map<std::string_view, std::string_view> const keys{{"beta1", "betas.0"},
                                                          {"beta2", "betas.1"}};
  for (auto const& [setting, value] : ours.settings.at(tensor)) {
    if (may_differ.contains(setting)) continue;
    if (setting == "lr") {
      require_same_rate(parameter, group, value, ours, steps);
    } else {
      std::string_view const key = keys.contains(setting) ? keys.at(setting) : setting;
      require_same(parameter, setting, number(concat(group, key)), value);
    }
  }
}

SHARDLIB_BODY void SavedAdamW::require_same_rate(std::string const& parameter,
                                                 std::string const& group, double base,
                                                 SourceStatus const& ours, Index steps) const {
  // A scheduler keeps the base rate apart. A loop that sets `lr` by hand saves none.
  std::string const initial = group + "initial_lr";
  if (!text(initial).empty() || files_->find(initial) != nullptr)
    require_same(parameter, "lr", number(initial), base);

  // PyTorch's schedulers multiply step by step, perhaps in float32, and may not land on zero.
  double const saved = number(group + "lr");
  auto const is_saved = [&](double rate) {
    return std::abs(rate - saved) <= 1e-5 * rate + 1e-9 * base;
  };
  // A loop saves the rate of its next step or of its last, by when it steps the scheduler.
  double const next = ours.schedule(base, steps);
  if (is_saved(next) || is_saved(ours.schedule(base, std::max<Index>(steps - 1, 0)))) return;
  throw FileError(subject_, " has trained ", quote(parameter), " with lr ", saved, " after ", steps,
                  " steps, but this AdamW has ", next,
                  " there. Give it the same rate and schedule, ", "or put \"lr\" in `may_differ`.");
}

SHARDLIB_BODY void SavedAdamW::require_same(std::string const& parameter, std::string_view setting,
                                            double saved, double ours) const {
  if (static_cast<float>(saved) == static_cast<float>(ours)) return;
  throw FileError(subject_, " has trained ", quote(parameter), " with ", setting, ' ', saved,
                  ", but this AdamW has ", ours, ". Give it the same, or put \"", setting,
                  "\" in `may_differ`.");
}

SHARDLIB_BODY std::string_view SavedAdamW::text(std::string const& name) const {
  auto const found = files_->values().find(name);
  return found == files_->values().end() ? std::string_view{} : found->second;
}

SHARDLIB_BODY double SavedAdamW::number(std::string const& name) const {
  double value = 0;
  bool is_read = true;
  StoredTensor const* const tensor = files_->find(name);
  if (tensor == nullptr || tensor->shape.numel() != 1) {
    std::string_view const digits = text(name);
    auto const [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    is_read = error == std::errc{} && end == digits.data() + digits.size();
  } else if (is_floating(tensor->dtype)) {
    files_->read(name, {0, 1}, std::span{&value, 1});
  } else {
    Index whole = 0;
    files_->read(name, {0, 1}, std::span{&whole, 1});
    value = static_cast<double>(whole);
  }
  if (is_read && is_finite(value)) return value;
  throw FileError(
      subject_, " has no finite number ", quote(name), ". Save all that ",
      "the optimizer's state_dict() or get_state_dict gives, with plain numbers as settings.");
}

}  // namespace shardlib::detail
