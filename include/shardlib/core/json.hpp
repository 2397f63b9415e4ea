#pragma once

#include <shardlib/core/json_limits.hpp>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// Reads JSON without building a tree, so a checkpoint's header takes only the memory of what its
// reader keeps. This is private, and slow to compile header-only, so only code for files includes
// it.

namespace shardlib::detail {

/// One value of a document. An object or an array comes before its members.
struct JsonValue {
  /// A `count` is an integer from 0 to 2^64 - 1. `other` is any other number, or a boolean.
  enum class Kind : std::uint8_t { object, array, string, count, null, other };

  Kind kind;
  /// The keys that lead to it. An item of an array has an empty key.
  std::span<std::string const> path;
  std::string_view text{};
  std::uint64_t count = 0;
  /// The value of any number, a `count` included.
  std::optional<double> number{};
};

using JsonVisitor = std::function<void(JsonValue const&)>;

/// Visits each value in the document's order. A byte order mark is skipped.
/// @throws FileError that starts with `subject`, for bad syntax or a limit that is passed.
void walk_json(std::string_view document, std::string_view subject, JsonVisitor const& visit,
               std::size_t most_bytes = max_json_bytes);

/// Refuses all that `walk_json` does, and what a tree would mishandle: a repeated key, which it
/// would hide, and so many values that it would take gigabytes.
void require_fit_for_tree(std::string_view document, std::string_view subject);

/// `text` as a JSON string, with its quotes.
/// @throws UsageError unless it is UTF-8.
std::string json_string(std::string_view text);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/core/json.ipp>
#endif
