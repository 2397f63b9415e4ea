#pragma once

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

/// The first limit that the document passes, as words to follow its name. The syntax may be bad.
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
