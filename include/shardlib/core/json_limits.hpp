#pragma once

#include <shardlib/core/error.hpp>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>

// The limits of every JSON document. They are checked from its punctuation alone, which is many
// times faster than parsing, and before a reader has kept anything.

namespace shardlib::detail {

inline constexpr std::size_t max_json_bytes = std::size_t{64} << 20;
inline constexpr std::size_t max_json_depth = 32;
/// Of one string, or of what lies between two. On an error the parser makes several escaped copies
/// of everything since the last string.
inline constexpr std::size_t max_json_stretch = std::size_t{8} << 20;
/// It bounds the parser's time.
inline constexpr std::size_t max_json_values = 8'000'000;
/// Of one object, and so of tensors, files or values. It bounds a reader's memory.
inline constexpr std::size_t max_entries = 500'000;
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

/// The first limit that the document passes, as words to follow its name. The syntax may be bad.
inline std::optional<std::string> find_passed_limit(std::string_view document) {
  if (document.size() > max_json_bytes) {
    return concat("has ", document.size(), " bytes, past the limit of ",
                  describe_bytes(max_json_bytes));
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

/// The document with its inner objects and arrays emptied, cut off at `most_bytes`. It shows what
/// kind of document that is, at little cost.
inline std::string top_level_of(std::string_view document, std::size_t most_bytes) {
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

/// Refuses a long name in the file that `subject` describes.
inline void require_short_name(std::string_view subject, std::string_view name) {
  if (name.size() <= max_name_bytes) return;
  throw FileError(subject, " has a name of ", name.size(), " bytes, past the limit of ",
                  max_name_bytes, ". It starts with ", quote(name.substr(0, 40)),
                  ". Use shorter names.");
}

}  // namespace shardlib::detail
