#pragma once

#include <shardlib/checkpoint/mapping/name_pattern.hpp>
#include <shardlib/core/error.hpp>

#include <algorithm>
#include <set>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY NamePattern::NamePattern(std::string text) : text_{std::move(text)} {
  auto const refuse = [&](std::string_view fault) {
    throw UsageError("the pattern ", quote(text_), " has ", fault,
                     ". Write it like \"h.{layer}.*.weight\".");
  };
  for (std::size_t at = 0; at < text_.size(); ++at) {
    if (text_[at] != '*' && text_[at] != '{' && text_[at] != '}') {
      literals_.back() += text_[at];
      continue;
    }
    std::string capture;
    if (text_[at] != '*') {
      std::size_t const end = text_.find_first_of("{}", at + 1);
      if (text_[at] == '}' || end == std::string::npos || text_[end] == '{')
        refuse("a brace that is not one of a pair");
      capture = text_.substr(at + 1, end - at - 1);
      if (capture.empty()) refuse("a capture with no name");
      if (std::ranges::count(captures_, capture) > 0) refuse("two captures of one name");
      at = end;
    }
    if (!captures_.empty() && literals_.back().empty())
      refuse("two captures with nothing between them");
    captures_.push_back(std::move(capture));
    literals_.emplace_back();
  }
}

/// Backtracks, but tries each capture at each position only once.
struct NamePattern::Search {
  NamePattern const* pattern;
  std::string_view number;
  Captures found{};
  std::set<std::pair<std::size_t, std::size_t>> tried{};

  static bool is_number(std::string_view text) {
    constexpr std::size_t most_digits = 9;
    return !text.empty() && text.size() <= most_digits && (text == "0" || text.front() != '0') &&
           text.find_first_not_of("0123456789") == std::string_view::npos;
  }

  /// Whether the pattern from its literal `i` on matches `rest`.
  bool matches(std::size_t i, std::string_view rest) {
    if (!rest.starts_with(pattern->literals_[i])) return false;
    rest.remove_prefix(pattern->literals_[i].size());
    if (i == pattern->captures_.size()) return rest.empty();
    if (!tried.emplace(i, rest.size()).second) return false;
    std::string const& capture = pattern->captures_[i];
    for (std::size_t length = 0; length <= rest.size(); ++length) {
      std::string_view const taken = rest.substr(0, length);
      if (!number.empty() && capture == number && !is_number(taken)) continue;
      if (!matches(i + 1, rest.substr(length))) continue;
      if (!capture.empty()) found[capture] = taken;
      return true;
    }
    return false;
  }
};

SHARDLIB_BODY std::optional<Captures> NamePattern::match(std::string_view name,
                                                         std::string_view number) const {
  Search search{this, number};
  if (!name.ends_with(literals_.back()) || !search.matches(0, name)) return std::nullopt;
  return std::move(search.found);
}

SHARDLIB_BODY std::string NamePattern::filled(Captures const& captures) const {
  std::string name = literals_.front();
  for (std::size_t i = 0; i < captures_.size(); ++i) {
    auto const found = captures.find(captures_[i]);
    if (found == captures.end()) {
      throw UsageError("nothing fills the ", captures_[i].empty() ? "*" : '{' + captures_[i] + '}',
                       " of the new name ", quote(text_),
                       ". Use only captures that the matched names have.");
    }
    name.append(found->second).append(literals_[i + 1]);
  }
  return name;
}

SHARDLIB_BODY std::string NamePattern::number_beside(NamePattern const& whole) const {
  std::vector<std::string> own = captures_;
  std::erase_if(own, [&](std::string const& capture) {
    return capture.empty() || std::ranges::count(whole.captures_, capture) > 0;
  });
  if (own.size() == 1) return own.front();
  throw UsageError(quote(text_), " has ", own.size(), " captures that ", quote(whole.text_),
                   " lacks. Give it just one, for the number of each part of the stack.");
}

}  // namespace shardlib::detail
