#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace kg {

/// The names of a head, a relation and a tail.
using Triple = std::array<std::string, 3>;

struct Triples {
  std::vector<Triple> all;
  bool has_header = false;
  /// Whether that gave the columns in another order.
  bool is_reordered = false;
};

/// 0, 1 or 2 for a word that usually heads that column.
std::optional<std::size_t> column_named(std::string word);

/// Reads a line for each triple, whose names are parted by tabs, commas or spaces. A first line
/// that names the columns is left out, and gives their order.
/// @throws sl::FileError with the line and the cause.
Triples read_triples(std::filesystem::path const& path);

}  // namespace kg
