#pragma once

#include <optional>
#include <string>
#include <string_view>

// The limits of every JSON document. They are checked from its punctuation alone, which is many
// times faster than parsing, and before a reader has kept anything.

namespace shardlib::detail {

inline constexpr std::size_t max_json_bytes = std::size_t{64} << 20;
inline constexpr std::size_t max_json_depth = 32;
/// The most bytes in one string, or between two. On an error the parser makes several escaped
/// copies of everything since the last string.
inline constexpr std::size_t max_json_stretch = std::size_t{8} << 20;
/// The most values in a document, which bounds the parser's time.
inline constexpr std::size_t max_json_values = 8'000'000;
/// The most members of one object, and so the most tensors, files or values of a checkpoint. It
/// bounds a reader's memory.
inline constexpr std::size_t max_entries = 500'000;

/// Describes the first limit that the document passes, in words that can follow the document's
/// name. The document need not be valid JSON.
std::optional<std::string> find_passed_limit(std::string_view document,
                                             std::size_t most_bytes = max_json_bytes);

/// The document with its inner objects and arrays emptied, cut off at `most_bytes`. It shows what
/// kind of document that is, at little cost.
std::string top_level_of(std::string_view document, std::size_t most_bytes);

/// Refuses a long name in the file that `subject` describes.
void require_short_name(std::string_view subject, std::string_view name);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/core/json_limits.ipp>
#endif
