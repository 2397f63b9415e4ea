#pragma once

#include <shardlib/interop/c/arguments.hpp>
#include <shardlib/tensor/shard.hpp>

#include <fnmatch.h>

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardlib::detail::c {

/// The shell patterns by which C picks names. c.h gives their syntax.
class Patterns {
 public:
  Patterns(char const* text, char const* argument) {
    for (std::string_view rest = required(text, argument); !rest.empty();) {
      std::string_view const word = rest.substr(0, rest.find(' '));
      rest.remove_prefix(std::min(word.size() + 1, rest.size()));
      if (word.starts_with('!')) {
        excluded_.emplace_back(word.substr(1));
      } else if (!word.empty()) {
        included_.emplace_back(word);
      }
    }
    if (included_.empty() && excluded_.empty())
      throw UsageError("`", argument, "` has no pattern. Give one, such as \"*.bias\".");
  }

  /// A tied tensor is matched by any of its names.
  bool operator()(TensorInfo const& tensor) const {
    auto const fits = [&](std::string const& pattern) { return matches(pattern, tensor); };
    return (included_.empty() || std::ranges::any_of(included_, fits)) &&
           std::ranges::none_of(excluded_, fits);
  }

  /// As a selector among a source's tensors. A pattern that matches none of them is refused,
  /// because a misspelt one would otherwise change the training in silence.
  [[nodiscard]] Selector among(std::span<Shard const> shards) const {
    for (auto const* const patterns : {&included_, &excluded_}) {
      for (std::string const& pattern : *patterns) {
        auto const fits = [&](Shard const& shard) { return matches(pattern, *shard.tensor); };
        if (std::ranges::any_of(shards, fits)) continue;
        throw UsageError("the pattern ", quote(pattern),
                         " matches no tensor. It must match a whole name, so add * if need be.");
      }
    }
    return *this;
  }

 private:
  static bool matches(std::string const& pattern, TensorInfo const& tensor) {
    auto const fits = [&](std::string const& name) {
      return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    };
    return fits(tensor.name) || std::ranges::any_of(tensor.aliases, fits);
  }

  std::vector<std::string> included_;
  std::vector<std::string> excluded_;
};

/// Null patterns give no selector.
inline Selector optional_selector(char const* patterns, std::span<Shard const> shards) {
  return patterns == nullptr ? Selector{} : Patterns{patterns, "patterns"}.among(shards);
}

}  // namespace shardlib::detail::c
