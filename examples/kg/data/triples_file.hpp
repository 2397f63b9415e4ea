#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <vector>

namespace kg {

/// The names of a head, a relation and a tail.
using Triple = std::array<std::string, 3>;

/// Reads a line for each triple, whose names are parted by tabs, commas or spaces. A first line
/// that names the columns is left out, and gives their order.
/// @throws sl::FileError with the line and the cause.
std::vector<Triple> read_triples(std::filesystem::path const& path);

}  // namespace kg
