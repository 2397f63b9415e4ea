#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace kg {

/// The names of a head, a relation and a tail.
using Triple = std::array<std::string, 3>;

/// Which of a line's fields are the head, the relation and the tail.
struct Columns {
  /// Reads the words of `--columns`. They name every column in order, as in
  /// `head,tail,relation,weight`, or give a header's words, as in
  /// `head=drug,relation=effect,tail=gene`.
  /// @throws sl::UsageError that shows both forms.
  static Columns parse(std::vector<std::string> const& words);

  std::array<std::size_t, 3> places{0, 1, 2};
  /// The fields on a line.
  std::size_t count = 3;
  /// If set, each file's first line has these words, and gives the places and the count.
  std::optional<Triple> headings{};
};

struct Triples {
  std::vector<Triple> all;
  /// The number of the first line that is not blank.
  std::size_t first_line = 1;
  bool has_header = false;
  /// Whether the columns were in another order than head, relation, tail.
  bool is_reordered = false;
};

/// Reads a triple from each line. A header in the usual words, or in those of `given`, is left out.
/// It gives the order of the columns.
/// @throws sl::FileError with the line and the cause.
Triples read_triples(std::filesystem::path const& path, std::optional<Columns> const& given = {});

}  // namespace kg
