#pragma once

#include <shardlib/checkpoint/format/cast.hpp>
#include <shardlib/checkpoint/state.hpp>
#include <shardlib/checkpoint/steps/load_plan.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY LoadPlan::LoadPlan(Listing const& listing, std::span<StoredTensor const> tensors,
                                 Values const& values, LoadOptions const& options,
                                 std::string subject)
    : subject_{std::move(subject)} {
  match_tensors(listing, tensors, options);
  match_values(listing, values, options);
  if (options.strict) require_same_names();
  for (Match const& match : matches_) {
    for (StoredTensor const* const stored : match.stored) require_fit(*match.held, *stored);
  }
}

SHARDLIB_BODY void LoadPlan::assign_values() const {
  for (auto const& assign : assignments_) assign();
}

SHARDLIB_BODY std::string LoadPlan::description() const {
  std::string text;
  for (Match const& match : matches_) {
    text += concat(quote(match.held->name()), " from ", quote(match.stored.front()->name), '\n');
  }
  return text;
}

SHARDLIB_BODY void LoadPlan::match_tensors(Listing const& listing,
                                           std::span<StoredTensor const> tensors,
                                           LoadOptions const& options) {
  for (HeldTensor const& held : listing.tensors) {
    if (!is_dropped(held.name(), options)) matches_.push_back({&held});
  }
  std::map<std::string, Match*> by_name;
  for (Match& match : matches_) {
    for (std::string const& name : match.held->names) by_name.emplace(name, &match);
  }
  for (StoredTensor const& stored : tensors) {
    if (Match* const match = find_target(by_name, stored.name, options))
      match->stored.push_back(&stored);
  }
  for (Match const& match : matches_) {
    if (match.stored.empty()) report_.missing.push_back(match.held->name());
  }
  std::erase_if(matches_, [](Match const& match) { return match.stored.empty(); });
}

SHARDLIB_BODY void LoadPlan::match_values(Listing const& listing, Values const& values,
                                          LoadOptions const& options) {
  std::map<std::string, HeldValue const*> waiting;
  for (HeldValue const& held : listing.values) {
    if (!is_dropped(held.name, options)) waiting.emplace(held.name, &held);
  }
  for (auto const& [name, text] : values) {
    HeldValue const* const held = find_target(waiting, name, options);
    if (held == nullptr) continue;
    try {
      assignments_.push_back(held->parse(text));
    } catch (FileError const& error) {
      throw FileError("the value ", quote(name), " in ", subject_, ' ', error.message());
    }
    waiting.erase(held->name);
  }
  for (auto const& [name, held] : waiting) report_.missing.push_back(name);
}

SHARDLIB_BODY std::string LoadPlan::list_some(std::string_view label,
                                              std::span<std::string const> names) {
  if (names.empty()) return "";
  std::vector<std::string> shown;
  for (auto const& name : names.first(std::min<std::size_t>(names.size(), 5)))
    shown.push_back(quote(name));
  std::size_t const more = names.size() - shown.size();
  return concat(label, join(shown), more > 0 ? concat(" and ", more, " more. ") : ". ");
}

SHARDLIB_BODY void LoadPlan::require_same_names() const {
  if (report_.missing.empty() && report_.unexpected.empty()) return;
  throw FileError(subject_, " does not match what it is loaded into. ",
                  list_some("It is missing ", report_.missing),
                  list_some("It has the unexpected ", report_.unexpected),
                  "Use the model that saved it, or load with `rename`, `drop` or `strict` off.");
}

SHARDLIB_BODY void LoadPlan::require_fit(HeldTensor const& held, StoredTensor const& stored) const {
  std::string const entry = concat(quote(stored.name), " in ", subject_);
  if (stored.per_rank && held.per_rank && stored.shape[0] != held.shape[0]) {
    throw ShapeError(entry, " is per rank, and was saved on ", stored.shape[0],
                     " ranks, but there ", "are ", held.shape[0],
                     ". Use as many, or leave it out with `drop`.");
  }
  if (stored.shape != held.shape) {
    throw ShapeError(entry, " has the shape ", stored.shape, ", but the model's ",
                     quote(held.name()), " has ", held.shape,
                     ". Make the model's sizes match the file's.");
  }
  if (can_cast(stored.dtype, held.dtype)) return;
  throw FileError(entry, " is stored as ", stored.format_dtype, ", which cannot be loaded as ",
                  held.dtype, ". ", casting_rule, ": load it as ", stored.dtype, '.');
}

}  // namespace shardlib::detail
