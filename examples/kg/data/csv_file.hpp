#pragma once

#include <shardlib/core/error.hpp>

#include <filesystem>
#include <string>
#include <vector>

namespace kg {

/// One line that is not blank.
struct CsvRow {
  /// Counted from 1.
  std::size_t number;
  std::string text;
  std::vector<std::string> fields{};
};

/// A text file with a row on each line.
struct CsvFile {
  /// The fields are parted by the first of tabs, commas and spaces that gives half the lines three.
  /// @throws sl::FileError with the line and the cause.
  static CsvFile read(std::filesystem::path const& path);

  /// Throws an error whose `cause` follows the name of a line.
  template <class... Parts>
  [[noreturn]] void fail(std::size_t line, Parts const&... cause) const {
    throw sl::FileError("line ", line, " of '", sl::printable(path.native()), "' ", cause...);
  }

  std::filesystem::path path;
  /// "tabs", "commas" or "spaces".
  char const* separator = "tabs";
  std::vector<CsvRow> rows{};
};

}  // namespace kg
