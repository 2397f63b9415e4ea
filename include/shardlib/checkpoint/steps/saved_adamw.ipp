#pragma once

#include <shardlib/checkpoint/steps/saved_adamw.hpp>
#include <shardlib/core/float16.hpp>
#include <shardlib/tensor/cast.hpp>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace shardlib::detail {

inline constexpr std::string_view first_moment_suffix = ".exp_avg";

SHARDLIB_BODY SavedAdamW::SavedAdamW(TensorFiles const& files, std::string prefix)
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
  for (Index g = 0;; ++g) {
    std::string const group = concat(prefix_, "param_groups.", g, '.');
    if (text(group + "eps").empty()) break;
    for (Index i = 0; !text(concat(group, "params.", i)).empty(); ++i)
      groups_.emplace(text(concat(group, "params.", i)), group);
  }
}

SHARDLIB_BODY std::optional<std::string> SavedAdamW::parameter_of(std::string const& stored) const {
  std::string const before = prefix_ + "state.";
  std::size_t const around = before.size() + first_moment_suffix.size();
  if (stored.size() <= around || !stored.starts_with(before) ||
      !stored.ends_with(first_moment_suffix) || files_->find(stored) == nullptr)
    return std::nullopt;
  return stored.substr(before.size(), stored.size() - around);
}

SHARDLIB_BODY Index SavedAdamW::steps_of(std::string const& parameter) const {
  std::string const name = concat(prefix_, "state.", parameter, ".step");
  double const steps = number(name);
  if (steps >= 0 && steps <= 0x1p53 && steps == std::floor(steps)) return static_cast<Index>(steps);
  throw FileError(quote(name), " in ", subject_, " is ", steps,
                  ", which is no count of steps. Use an earlier checkpoint.");
}

SHARDLIB_BODY void SavedAdamW::require_same_updates(
    std::string const& parameter, std::map<std::string_view, double> const& ours,
    std::set<std::string, std::less<>> const& may_differ) const {
  // With `flatten_optimizer_state_dict`, each parameter has a group under its own name.
  auto const listed = groups_.find(parameter);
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

  // A scheduler keeps the base rate apart, and overwrites `lr`.
  bool const is_scheduled =
      !text(group + "initial_lr").empty() || files_->find(group + "initial_lr") != nullptr;
  std::map<std::string_view, std::string_view> const keys{
      {"lr", is_scheduled ? "initial_lr" : "lr"}, {"beta1", "betas.0"}, {"beta2", "betas.1"}};
  for (auto const& [setting, value] : ours) {
    if (may_differ.contains(setting)) continue;
    double const saved = number(concat(group, keys.contains(setting) ? keys.at(setting) : setting));
    if (static_cast<float>(saved) == static_cast<float>(value)) continue;
    throw FileError(subject_, " has trained ", quote(parameter), " with ", setting, ' ', saved,
                    ", but this AdamW has ", value, ". Give it the same, or put \"", setting,
                    "\" in `may_differ`.");
  }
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
  throw FileError(subject_, " has no finite number ", quote(name), ". Save all that ",
                  "get_state_dict gives for the optimizer.");
}

}  // namespace shardlib::detail
