#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/core/json_limits.hpp>

#include <algorithm>
#include <array>

namespace shardlib::detail {

inline constexpr std::size_t max_name_bytes = 4096;

/// Calls `visit(position, depth)` for each quote that starts or ends a string, and for each
/// bracket, comma and colon outside them, until it returns false. A bracket is inside its level.
template <class Visit>
void for_each_json_mark(std::string_view document, Visit visit) {
  std::size_t depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < document.size(); ++at) {
    char const byte = document[at];
    if (in_string && byte != '"') {
      at += byte == '\\' ? 1 : 0;
      continue;
    }
    bool const opens = byte == '{' || byte == '[';
    bool const closes = byte == '}' || byte == ']';
    if (!opens && !closes && byte != '"' && byte != ',' && byte != ':') continue;
    in_string = byte == '"' && !in_string;
    depth += opens ? 1 : 0;
    if (!visit(at, depth)) return;
    depth -= closes && depth > 0 ? 1 : 0;
  }
}

SHARDLIB_BODY std::optional<std::string> find_passed_limit(std::string_view document,
                                                           std::size_t most_bytes) {
  if (document.size() > most_bytes) {
    return concat("has ", document.size(), " bytes, past the limit of ",
                  describe_bytes(most_bytes));
  }
  std::array<std::size_t, max_json_depth + 2> entries{};  // of the open object at each depth
  std::size_t values = 0;
  std::size_t last_quote = 0;
  std::size_t end = document.size();
  std::size_t level = 0;
  for_each_json_mark(document, [&](std::size_t at, std::size_t depth) {
    char const mark = document[at];
    if (mark == '"' && at - last_quote <= max_json_stretch) last_quote = at;
    if (mark == '{' || mark == '[') entries[depth] = 0;
    if (mark == '{' || mark == '[' || mark == ',') ++values;
    if (mark == ':') ++entries[depth];
    level = depth;
    if (depth <= max_json_depth && entries[depth] <= max_entries && values <= max_json_values)
      return true;
    end = at;
    return false;
  });
  if (end - last_quote > max_json_stretch) {
    return concat("has a string, or a stretch without one, past the limit of ",
                  describe_bytes(max_json_stretch));
  }
  if (level > max_json_depth) return concat("nests past the limit of ", max_json_depth, " levels");
  if (entries[level] > max_entries)
    return concat("has more than the limit of ", max_entries, " entries in one object");
  if (values > max_json_values)
    return concat("has more than the limit of ", max_json_values, " JSON values");
  return std::nullopt;
}

SHARDLIB_BODY std::string top_level_of(std::string_view document, std::size_t most_bytes) {
  std::string top;
  std::size_t from = 0;
  for_each_json_mark(document, [&](std::size_t at, std::size_t depth) {
    char const mark = document[at];
    if (depth == 2 && (mark == '}' || mark == ']')) from = at;
    if (depth < 2 || (depth == 2 && (mark == '{' || mark == '['))) {
      top += document.substr(from, std::min(at + 1 - from, most_bytes - top.size()));
      from = at + 1;
    }
    return top.size() < most_bytes;
  });
  return top;
}

SHARDLIB_BODY void require_short_name(std::string_view subject, std::string_view name) {
  if (name.size() <= max_name_bytes) return;
  throw FileError(subject, " has a name of ", name.size(), " bytes, past the limit of ",
                  max_name_bytes, ". It starts with ", quote(name.substr(0, 40)),
                  ". Use shorter names.");
}

}  // namespace shardlib::detail
