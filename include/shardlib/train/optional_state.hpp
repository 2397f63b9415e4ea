#pragma once

#include <shardlib/checkpoint/state.hpp>

#include <filesystem>
#include <initializer_list>
#include <string_view>

namespace shardlib::detail {

/// Collective. A strict load, except that a name with one of these prefixes may be missing on
/// either side.
void load_with_optional(AnyGroup const& group, std::filesystem::path const& folder,
                        State const& state, std::initializer_list<std::string_view> prefixes);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/optional_state.ipp>
#endif
