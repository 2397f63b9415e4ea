#pragma once

#include <shardlib/checkpoint/format/scaled_tiles.hpp>
#include <shardlib/checkpoint/steps/load_plan.hpp>
#include <shardlib/tensor/cast.hpp>

#include <algorithm>
#include <set>

namespace shardlib::detail {

/// Finds the entry of a state that a stored name leads to, under a load's `rename` and `drop`. What
/// belongs to a tensor follows that tensor's name, and its ties.
class NameFinder {
 public:
  struct Finding {
    /// The entry's number.
    std::optional<std::size_t> entry{};
    bool is_passed_over = false;
    /// It is stored under another of its owner's names, which counts only if its own is not stored.
    bool is_by_tie = false;
  };

  explicit NameFinder(LoadOptions const& options) : options_{&options} {}

  [[nodiscard]] bool is_dropped(std::string const& name) const {
    return options_->drop && options_->drop(name);
  }

  void add(std::size_t entry, std::span<std::string const> names, Origin const& origin) {
    for (std::string const& name : names) own_names_.emplace(name, entry);
    for (std::string const& name : origin.plain_names) other_names_.emplace(name, entry);
    if (!origin.pattern) return;
    patterns_.emplace(origin.pattern->before, origin.pattern->after);
    for (std::string const& owner : origin.pattern->owner_names)
      other_names_.emplace(origin.pattern->with(owner), entry);
  }

  [[nodiscard]] Finding find(std::string const& stored) const {
    std::optional<std::string> const name = renamed(stored);
    if (!name || is_dropped(*name)) return {.is_passed_over = true};
    Finding const direct = look_up(*name);
    if (direct.entry && *name != stored) return direct;
    for (auto const& [before, after] : patterns_) {
      std::size_t const around = before.size() + after.size();
      if (stored.size() <= around || !stored.starts_with(before) || !stored.ends_with(after))
        continue;
      std::string const owner = stored.substr(before.size(), stored.size() - around);
      std::optional<std::string> const other = renamed(owner);
      if (!other || *other == owner) continue;
      std::string const followed = concat(before, *other, after);
      if (is_dropped(followed)) return {.is_passed_over = true};
      if (Finding const found = look_up(followed); found.entry) return found;
    }
    return direct;
  }

 private:
  [[nodiscard]] std::optional<std::string> renamed(std::string const& name) const {
    return options_->rename ? options_->rename(name) : name;
  }

  [[nodiscard]] Finding look_up(std::string const& name) const {
    if (auto const own = own_names_.find(name); own != own_names_.end()) return {own->second};
    if (auto const other = other_names_.find(name); other != other_names_.end())
      return {.entry = other->second, .is_by_tie = true};
    return {};
  }

  LoadOptions const* options_;
  std::map<std::string, std::size_t> own_names_;
  std::map<std::string, std::size_t> other_names_;
  /// The texts that come before and after an owner's name in some entry's.
  std::set<std::pair<std::string, std::string>> patterns_;
};

SHARDLIB_BODY LoadPlan::LoadPlan(Listing const& listing, std::span<StoredTensor const> tensors,
                                 Values const& values, LoadOptions const& options,
                                 std::string subject, Values const& unread, std::string_view remedy)
    : subject_{std::move(subject)} {
  match_tensors(listing, tensors, options);
  match_values(listing, values, options);
  for (auto const& [name, what] : unread) {
    if (!NameFinder{options}.find(name).is_passed_over) report_.unexpected.push_back(name);
  }
  if (options.strict) require_same_names(unread, remedy);
  keep_state_together(listing);
  tie_shared_counts();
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

SHARDLIB_BODY std::vector<ListedTensor const*> LoadPlan::written() const {
  std::vector<ListedTensor const*> all;
  all.reserve(matches_.size());
  for (Match const& match : matches_) all.push_back(match.held);
  return all;
}

SHARDLIB_BODY void LoadPlan::match_tensors(Listing const& listing,
                                           std::span<StoredTensor const> tensors,
                                           LoadOptions const& options) {
  NameFinder names{options};
  for (ListedTensor const& held : listing.tensors) {
    if (names.is_dropped(held.name())) continue;
    names.add(matches_.size(), held.names, held.origin);
    matches_.push_back({&held});
  }
  std::vector<std::pair<std::size_t, StoredTensor const*>> by_tie;
  for (StoredTensor const& stored : tensors) {
    auto const [entry, is_passed_over, is_by_tie] = names.find(stored.name);
    if (entry && is_by_tie) {
      by_tie.emplace_back(*entry, &stored);
    } else if (entry) {
      matches_[*entry].stored.push_back(&stored);
    } else if (!is_passed_over) {
      report_.unexpected.push_back(stored.name);
    }
  }
  for (auto const& [entry, stored] : by_tie) {
    if (matches_[entry].stored.empty()) {
      matches_[entry].stored.push_back(stored);
    } else {
      report_.unexpected.push_back(stored->name);
    }
  }
  std::set<StoredTensor const*> dequantized;
  for (Match const& match : matches_) {
    if (match.stored.empty()) report_.missing.push_back(match.held->name());
    for (StoredTensor const* const stored : match.stored) {
      if (dequantizes(*stored, match.held->dtype)) dequantized.insert(stored);
    }
  }
  // Scales go with their codes, by their stored names, whatever `rename` and `drop` say of them.
  std::erase_if(report_.unexpected, [&](std::string const& name) {
    StoredTensor const* const codes = codes_of(name, tensors);
    return codes != nullptr &&
           (dequantized.contains(codes) || names.find(codes->name).is_passed_over);
  });
  std::erase_if(matches_, [](Match const& match) { return match.stored.empty(); });
  auto const is_loaded = [&](std::string_view name) {
    return std::ranges::any_of(matches_,
                               [&](Match const& match) { return match.stored[0]->name == name; });
  };
  for (StoredTensor const& stored : tensors) {
    std::string_view table = stored.name;
    if (!table.ends_with(open_ids_suffix) || is_loaded(table)) continue;
    table.remove_suffix(open_ids_suffix.size());
    if (is_loaded(table)) refuse_rows_without_ids(table);
  }
}

SHARDLIB_BODY void LoadPlan::keep_state_together(Listing const& listing) {
  using Key = std::pair<SourceStatus const*, TensorInfo const*>;
  auto const owners_of = [](ListedTensor const& held) {
    std::vector<Key> keys;
    for (Origin::Part const& part : held.origin.parts) {
      if (part.owner != nullptr) keys.emplace_back(part.status.get(), part.owner);
    }
    return keys;
  };
  std::map<Key, ListedTensor const*> moments;
  for (Match const& match : matches_) {
    if (match.held->origin.is_count) continue;
    for (Key const& key : owners_of(*match.held)) moments.emplace(key, match.held);
  }
  std::set<std::string> const missing{report_.missing.begin(), report_.missing.end()};
  std::set<Key> left_as_they_are;
  for (ListedTensor const& held : listing.tensors) {
    for (Key const& key : owners_of(held)) {
      auto const loaded = moments.find(key);
      if (loaded == moments.end() && !held.origin.is_count) left_as_they_are.insert(key);
      if (loaded == moments.end() || !missing.contains(held.name())) continue;
      throw FileError(subject_, " gives ", quote(loaded->second->name()), " but not ",
                      quote(held.name()), ", without which the next updates would be wrong. Map ",
                      "that name with `rename`, or `drop` both.");
    }
  }
  std::erase_if(matches_, [&](Match const& match) {
    return match.held->origin.is_count &&
           std::ranges::any_of(owners_of(*match.held),
                               [&](Key const& key) { return left_as_they_are.contains(key); });
  });
}

SHARDLIB_BODY void LoadPlan::tie_shared_counts() {
  std::map<TensorInfo const*, StoredTensor const*> firsts;
  for (Match& match : matches_) {
    if (!match.held->origin.is_count) continue;
    for (Origin::Part const& part : match.held->origin.parts) {
      StoredTensor const* const first = firsts.emplace(part.tensor, match.stored[0]).first->second;
      if (std::ranges::count(match.stored, first) == 0) match.stored.push_back(first);
    }
  }
}

SHARDLIB_BODY void LoadPlan::match_values(Listing const& listing, Values const& values,
                                          LoadOptions const& options) {
  NameFinder names{options};
  std::map<std::size_t, ListedValue const*> waiting;
  for (ListedValue const& held : listing.values) {
    if (names.is_dropped(held.name)) continue;
    names.add(waiting.size(), {&held.name, 1}, held.origin);
    waiting.emplace(waiting.size(), &held);
  }
  auto const parse = [&](ListedValue const& held, std::string const& name,
                         std::string const& text) {
    try {
      assignments_.push_back(held.parse(text));
    } catch (FileError const& error) {
      throw FileError("the value ", quote(name), " in ", subject_, ' ', error.message());
    }
  };
  for (auto const& [name, text] : values) {
    NameFinder::Finding const found = names.find(name);
    auto const held = found.entry ? waiting.extract(*found.entry) : decltype(waiting)::node_type{};
    if (!held && !found.is_passed_over && !is_optional(name)) report_.unexpected.push_back(name);
    if (held) parse(*held.mapped(), name, text);
  }
  std::set<SourceStatus const*> loaded;
  for (Match const& match : matches_) {
    for (Origin::Part const& part : match.held->origin.parts) loaded.insert(part.status.get());
  }
  for (auto const& [entry, held] : waiting) {
    auto const& parts = held->origin.parts;
    if (parts.empty() && !is_optional(held->name)) report_.missing.push_back(held->name);
    if (!parts.empty() && loaded.contains(parts[0].status.get())) parse(*held, held->name, "");
  }
}

inline std::string list_some(std::string_view label, std::span<std::string const> names) {
  if (names.empty()) return "";
  std::vector<std::string> shown;
  for (auto const& name : names.first(std::min<std::size_t>(names.size(), 5)))
    shown.push_back(quote(name));
  std::size_t const more = names.size() - shown.size();
  return concat(label, join(shown), more > 0 ? concat(" and ", more, " more. ") : ". ");
}

SHARDLIB_BODY void LoadPlan::require_same_names(Values const& unread,
                                                std::string_view remedy) const {
  if (report_.missing.empty() && report_.unexpected.empty()) return;
  auto const object =
      report_.unexpected.empty() ? unread.end() : unread.find(report_.unexpected.back());
  throw FileError(
      subject_, " does not match what it is loaded into. ",
      list_some("It is missing ", report_.missing),
      list_some("It has the unexpected ", report_.unexpected),
      object == unread.end() ? "" : describe_unread(object->first, object->second) + ' ', remedy);
}

SHARDLIB_BODY void LoadPlan::require_fit(ListedTensor const& held,
                                         StoredTensor const& stored) const {
  std::string const entry = concat(quote(stored.name), " in ", subject_);
  require_within_limits(stored, subject_);
  if (stored.per_rank && held.per_rank && stored.shape[0] != held.shape[0]) {
    throw ShapeError(entry, " is per rank, and was saved on ", stored.shape[0],
                     " ranks, but there ", "are ", held.shape[0],
                     ". Use as many, or leave it out with `drop`.");
  }
  if (stored.shape != held.shape) {
    throw ShapeError(entry, " has the shape ", stored.shape, ", but the model's ",
                     quote(held.name()), " has ", held.shape,
                     ". Make the model's sizes match the file's, or use `mapped`.");
  }
  if (can_cast(stored.dtype, held.dtype) || dequantizes(stored, held.dtype)) return;
  throw FileError(entry, " is stored as ", stored.format_dtype, ", which cannot be loaded as ",
                  held.dtype, ". ", casting_rule, ": load it as ", stored.dtype, '.');
}

}  // namespace shardlib::detail
