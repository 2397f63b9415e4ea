#pragma once

#include <shardlib/core/error.hpp>

#include <CLI/CLI.hpp>

#include <charconv>
#include <cstdint>
#include <string>

namespace examples {

inline constexpr char const* max_file_size_help =
    "The most that one weight file holds, such as 100KB or 2GiB; 5GB by default";

/// Reads the value of --max-file-size. KB, MB and GB are decimal, and KiB, MiB and GiB binary.
inline std::uint64_t parse_max_file_size(std::string const& text) {
  std::string count = text;
  std::uint64_t bytes = 0;
  sl::detail::ignoring_errors([&] {
    // CLI11 would also take 0, a sign, a unit alone, and 010 as octal.
    if (text.find_first_of("123456789") == 0 && CLI::AsSizeValue{true}(count).empty())
      std::from_chars(count.data(), count.data() + count.size(), bytes);
  });
  if (bytes > 0) return bytes;
  throw sl::UsageError("--max-file-size cannot be '", sl::printable(text),
                       "'. Use a whole number above 0 and a unit, such as 100KB, 1500MB or 2GiB.");
}

}  // namespace examples
