#pragma once

#include <shardlib/checkpoint/mapping/rule.hpp>

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY void settle_name(Origin& origin, std::string const& name) {
  if (!origin.pattern || name == origin.pattern->with(origin.pattern->owner_names.front())) return;
  origin.pattern.reset();
  origin.plain_names.clear();
}

/// Names an entry after the new names of its subject.
inline void name_after(MappingRule::Entry& entry, std::vector<std::string> subjects) {
  Origin& origin = entry.tensor.origin;
  entry.subjects = subjects;
  origin.plain_names.clear();
  if (!origin.pattern) {
    entry.tensor.names = std::move(subjects);
    return;
  }
  // A prefix of both the owner and the entry stays in front, if the owner keeps it.
  Origin::Pattern& pattern = *origin.pattern;
  std::string const& prefix = entry.prefix;
  if (std::ranges::all_of(subjects, [&](auto const& name) { return name.starts_with(prefix); })) {
    for (std::string& name : subjects) name.erase(0, prefix.size());
  } else if (pattern.prefix.starts_with(prefix)) {
    pattern.prefix.erase(0, prefix.size());
    pattern.before.erase(0, prefix.size());
  }
  pattern.owner_names = std::move(subjects);
  entry.tensor.names = {pattern.with(pattern.owner_names.front())};
}

/// A value whose copies must all load the same text.
inline HeldValue loaded_alike(HeldValue value) {
  value.parse = [parse = value.parse,
                 seen = std::make_shared<std::vector<std::string>>()](std::string const& text) {
    seen->push_back(text);
    if (text == seen->front()) return parse(text);
    throw FileError("is ", quote(text), ", but ", quote(seen->front()), " for another part of the ",
                    "same tensor. Leave all but one of them out with `drop`.");
  };
  return value;
}

/// One value for several, which must all have the same text.
inline HeldValue saved_alike(std::vector<HeldValue> const& parts) {
  HeldValue value = parts.front();
  value.text = [parts] {
    std::string text = parts.front().text();
    for (HeldValue const& part : parts) {
      if (part.text() == text) continue;
      throw UsageError("the values ", quote(parts.front().name), " and ", quote(part.name),
                       " differ, but their tensors are stored as one. Treat those alike, or save ",
                       "the optimizer without this mapping.");
    }
    return text;
  };
  value.parse = [parts](std::string const& text) -> std::function<void()> {
    std::vector<std::function<void()>> assignments;
    for (HeldValue const& part : parts) assignments.push_back(part.parse(text));
    return [assignments] {
      for (auto const& assign : assignments) assign();
    };
  };
  return value;
}

SHARDLIB_BODY Index MappingRule::Entry::extent(int dim) const {
  Shape const& shape = mapped_shape(tensor);
  if (dim >= 0 && dim < shape.ndim()) return shape[dim];
  throw ShapeError(refusal, "it has no dimension ", dim,
                   ". Count dimensions from 0, or narrow the pattern.");
}

SHARDLIB_BODY MappingRule::MappingRule(std::vector<ListedTensor>& tensors,
                                       std::vector<ListedValue>& values, std::string_view verb,
                                       std::span<std::string const> patterns, std::string number)
    : tensors_{&tensors},
      values_{&values},
      verb_{verb},
      patterns_{patterns.begin(), patterns.end()},
      number_{std::move(number)} {
  for (ListedTensor const& tensor : tensors) entries_.push_back({tensor});
  for (ListedValue const& value : values) {
    entries_.push_back(
        {{.names = {value.name}, .shape = {}, .dtype = DType::uint8, .origin = value.origin},
         static_cast<HeldValue const&>(value)});
  }
  find_subjects();
  if (std::ranges::any_of(entries_, [&](Entry const& entry) { return matches(entry.subjects); }))
    return;
  throw UsageError(
      "cannot ", verb, ' ', quote(join(patterns)), ": no tensor has such a name",
      tensors.empty() ? "" : concat(". There are names such as ", quote(join(tensors[0].names))),
      ". A pattern matches a whole name, as the rules before it have left that.");
}

SHARDLIB_BODY void MappingRule::find_subjects() {
  std::map<Origin::Identity, std::vector<std::string> const*> names;
  for (Entry& entry : entries_) {
    ListedTensor& tensor = entry.tensor;
    if (tensor.names.empty()) continue;
    settle_name(tensor.origin, tensor.name());
    if (entry.value || tensor.origin.pattern) continue;
    entry.subjects = tensor.names;
    names.emplace(tensor.origin.identity, &tensor.names);
  }
  for (Entry& entry : entries_) {
    if (!entry.tensor.origin.pattern) continue;
    Origin::Pattern const& pattern = *entry.tensor.origin.pattern;
    if (auto const owner = names.find(pattern.owner); owner != names.end()) {
      entry.subjects = *owner->second;
    } else {
      // Only the rule can tell whether a prefix was meant for the owner too.
      for (std::string const& name : pattern.owner_names)
        entry.subjects.push_back(pattern.prefix + name);
      if (!matches(entry.subjects)) entry.subjects = pattern.owner_names;
    }
    std::string const& seen = entry.subjects.front();
    if (std::string const& own = pattern.owner_names.front(); seen.ends_with(own))
      entry.prefix = seen.substr(0, seen.size() - own.size());
  }
}

SHARDLIB_BODY std::optional<MappingRule::Match> MappingRule::match(std::string const& name) const {
  for (std::size_t i = 0; i < patterns_.size(); ++i) {
    std::optional<Captures> captures = patterns_[i].match(name, number_);
    if (!captures) continue;
    Index const position =
        number_.empty() ? static_cast<Index>(i) : std::stoll(captures->at(number_));
    return Match{position, std::move(*captures)};
  }
  return std::nullopt;
}

SHARDLIB_BODY bool MappingRule::matches(std::span<std::string const> names) const {
  return std::ranges::any_of(names, [&](auto const& name) { return match(name).has_value(); });
}

SHARDLIB_BODY std::vector<MappingRule::Match> MappingRule::match_all(Entry const& entry) const {
  std::vector<Match> all;
  for (std::string const& name : entry.subjects) {
    std::optional<Match> found = match(name);
    if (!found || (!all.empty() && found->position != all.front().position)) {
      throw UsageError(entry.refusal, "it has the tied names ", quote(join(entry.subjects)),
                       ", which the rule does not treat alike. Keep only one with `renamed`.");
    }
    all.push_back(std::move(*found));
  }
  return all;
}

SHARDLIB_BODY std::vector<MappingRule::Entry> MappingRule::replace_matched(
    Callback<void(Entry&, std::vector<Entry>&)> replace) {
  std::vector<Entry> all;
  for (Entry& entry : entries_) {
    if (!matches(entry.subjects)) {
      all.push_back(std::move(entry));
      continue;
    }
    entry.refusal = concat("cannot ", verb_, ' ', quote(entry.tensor.name()), " of shape ",
                           mapped_shape(entry.tensor), ": ");
    replace(entry, all);
  }
  return all;
}

SHARDLIB_BODY void MappingRule::commit(std::vector<Entry> entries) {
  tensors_->clear();
  values_->clear();
  for (Entry& entry : entries) {
    if (entry.value) {
      entry.value->name = entry.tensor.name();
      values_->push_back({std::move(*entry.value), std::move(entry.tensor.origin)});
    } else {
      tensors_->push_back(std::move(entry.tensor));
    }
  }
}

SHARDLIB_BODY void MappingRule::rename(NamePattern const& to) {
  commit(replace_matched([&](Entry& entry, std::vector<Entry>& all) {
    std::vector<std::string> names = entry.subjects;
    for (std::string& name : names) {
      if (auto const found = match(name)) name = to.filled(found->captures);
    }
    name_after(entry, std::move(names));
    all.push_back(std::move(entry));
  }));
}

SHARDLIB_BODY void MappingRule::edit(Callback<void(Entry&)> change) {
  commit(replace_matched([&](Entry& entry, std::vector<Entry>& all) {
    require_mappable(entry.tensor, entry.refusal);
    change(entry);
    all.push_back(std::move(entry));
  }));
}

SHARDLIB_BODY void MappingRule::cut(int dim, Callback<std::vector<Cut>(Entry const&)> cuts_of) {
  commit(replace_matched([&](Entry& entry, std::vector<Entry>& all) {
    require_mappable(entry.tensor, entry.refusal);
    std::vector<Match> found = match_all(entry);
    if (entry.value) entry.value = loaded_alike(*entry.value);
    for (auto const& [name, range, number] : cuts_of(entry)) {
      Entry& part = all.emplace_back(entry);
      reframe(part.tensor, dim, range);
      if (!number.empty()) {
        std::vector<int> axes = axes_of(mapped_shape(part.tensor));
        axes.erase(axes.begin() + dim);
        permute(part.tensor, axes);
      }
      std::vector<std::string> names;
      for (Match& each : found) {
        if (!number.empty()) each.captures[number] = std::to_string(range.begin);
        names.push_back(name->filled(each.captures));
      }
      name_after(part, std::move(names));
    }
  }));
}

SHARDLIB_BODY void MappingRule::gather(int dim, NamePattern const& to) {
  // By their new names. Each will lie where the first of its members did.
  std::map<std::string, std::pair<std::size_t, Members>> groups;
  std::vector<Entry> entries = replace_matched([&](Entry& entry, std::vector<Entry>& all) {
    require_mappable(entry.tensor, entry.refusal);
    std::vector<Match> const found = match_all(entry);
    std::vector<std::string> names;
    for (Match const& each : found) names.push_back(to.filled(each.captures));
    name_after(entry, std::move(names));
    auto const [group, is_new] = groups.try_emplace(entry.tensor.name(), all.size(), Members{});
    if (is_new) all.push_back(entry);
    if (group->second.second.try_emplace(found.front().position, entry).second) return;
    throw UsageError(entry.refusal, "another tensor has the same place in ", quote(group->first),
                     ". Give the new name a capture that tells them apart.");
  });
  // A stack has no stated length, so what follows it must be as long as it is.
  std::map<std::string, std::size_t> lengths;
  for (auto& [name, group] : groups) {
    auto& [place, members] = group;
    require_complete(members, name);
    Entry const& first = members.begin()->second;
    if (!first.value) {
      std::size_t const length = lengths.emplace(first.subjects[0], members.size()).first->second;
      if (length != members.size()) {
        throw UsageError(first.refusal, quote(name), " would have ", members.size(), " parts, but ",
                         quote(first.subjects[0]), " or its other state has ", length,
                         ". Train all parts alike, or keep the optimizer outside of the mapping.");
      }
    }
    entries[place] = joined(members, dim);
  }
  commit(std::move(entries));
}

SHARDLIB_BODY void MappingRule::require_complete(Members const& members,
                                                 std::string const& name) const {
  Index const count = number_.empty() ? std::ssize(patterns_) : std::ssize(members);
  for (Index position = 0; position < count; ++position) {
    if (members.contains(position)) continue;
    Entry const& first = members.begin()->second;
    throw UsageError(first.refusal, quote(name), " lacks its part ",
                     number_.empty() ? quote(patterns_[static_cast<std::size_t>(position)].text())
                                     : concat("number ", position),
                     first.tensor.origin.pattern
                         ? ". Train all parts alike, or keep the optimizer outside of the mapping."
                         : ". Put that in the state, or narrow the pattern.");
  }
}

/// Throws unless two tensors can lie side by side along `dim`, as one stored tensor.
inline void require_joinable(MappingRule::Entry const& entry, MappingRule::Entry const& first,
                             int dim) {
  ListedTensor const& a = entry.tensor;
  ListedTensor const& b = first.tensor;
  Shape expected = mapped_shape(b);
  expected[dim] = entry.extent(dim);
  if (mapped_shape(a) != expected) {
    throw ShapeError(entry.refusal, "as a part it has the shape ", mapped_shape(a),
                     ", but the first has ", mapped_shape(b),
                     ". They may differ only in dimension ", dim,
                     " of a join, so pad or trim them.");
  }
  if (a.dtype != b.dtype || a.stored_dtype != b.stored_dtype) {
    throw UsageError(entry.refusal, "it holds ", a.dtype, " and is stored as ", a.stored_dtype,
                     ", but for the first part those are ", b.dtype, " and ", b.stored_dtype,
                     ". Give the parts one dtype, or store them apart.");
  }
  if (a.view != b.view || a.scaled_tile != b.scaled_tile || a.row_format != b.row_format ||
      entry.subjects != first.subjects || stands_for_owner(a) != stands_for_owner(b)) {
    throw UsageError(entry.refusal, "its view, its scaling or its ties are not those of the first ",
                     "part. Treat all the parts alike.");
  }
}

SHARDLIB_BODY MappingRule::Entry MappingRule::joined(Members& members, int dim) const {
  Entry& first = members.begin()->second;
  Index total = 0;
  std::vector<HeldValue> values;
  for (auto& [position, entry] : members) {
    if (!number_.empty()) {
      std::vector<int> axes = axes_of(mapped_shape(entry.tensor));
      if (dim < 0 || dim > std::ssize(axes) || std::ssize(axes) == Shape::max_dimensions) {
        throw ShapeError(entry.refusal, "it cannot gain a dimension ", dim, ". Count from 0, and ",
                         "keep within ", Shape::max_dimensions, " dimensions.");
      }
      axes.insert(axes.begin() + dim, -1);
      permute(entry.tensor, axes);
    }
    total += entry.extent(dim);
    require_joinable(entry, first, dim);
    if (entry.value) values.push_back(*entry.value);
  }
  Index start = 0;
  for (auto& [position, entry] : members) {
    Index const extent = entry.extent(dim);
    reframe(entry.tensor, dim, {-start, total - start});
    if (&entry != &first) overlay(first.tensor, entry.tensor);
    start += extent;
  }
  if (first.value) first.value = saved_alike(values);
  return std::move(first);
}

}  // namespace shardlib::detail
