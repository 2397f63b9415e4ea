#pragma once

#include <shardlib/checkpoint/steps/name_finder.hpp>

namespace shardlib::detail {

SHARDLIB_BODY void NameFinder::add(std::size_t entry, std::span<std::string const> names,
                                   Origin const& origin) {
  for (std::string const& name : names) own_names_.emplace(name, entry);
  for (std::string const& name : origin.plain_names) other_names_.emplace(name, entry);
  if (!origin.pattern) return;
  patterns_.emplace(origin.pattern->before, origin.pattern->after);
  for (std::string const& owner : origin.pattern->owner_names)
    other_names_.emplace(origin.pattern->with(owner), entry);
}

SHARDLIB_BODY NameFinder::Finding NameFinder::find(std::string const& stored) const {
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

SHARDLIB_BODY NameFinder::Finding NameFinder::look_up(std::string const& name) const {
  if (auto const own = own_names_.find(name); own != own_names_.end()) return {own->second};
  if (auto const other = other_names_.find(name); other != other_names_.end())
    return {.entry = other->second, .is_by_tie = true};
  return {};
}

}  // namespace shardlib::detail
