#pragma once

#include <shardlib/checkpoint/load.hpp>
#include <shardlib/train/optional_state.hpp>

#include <algorithm>
#include <set>
#include <string>

namespace shardlib::detail {

SHARDLIB_BODY void load_with_optional(AnyGroup const& group, std::filesystem::path const& folder,
                                      State const& state,
                                      std::initializer_list<std::string_view> prefixes) {
  TensorFiles const files = open_tensor_files(group, folder);
  Listing listing;
  group.host().together("the state to load", [&] { listing = state.list({group}); });
  std::set<std::string> unmatched;
  auto const toggle = [&](std::string const& name) {
    bool const is_optional =
        std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
    if (is_optional && unmatched.erase(name) == 0) unmatched.insert(name);
  };
  for (auto const& tensor : listing.tensors) toggle(tensor.name());
  for (auto const& held : listing.values) toggle(held.name);
  for (auto const& tensor : files.tensors()) toggle(tensor.name);
  for (auto const& stored : files.values()) toggle(stored.first);
  shardlib::load(group, files, state,
                 {.drop = [&](auto const& name) { return unmatched.contains(name); }});
}

}  // namespace shardlib::detail
