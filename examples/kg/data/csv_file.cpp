#include <csv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <memory>
#include <new>
#include <optional>

#include "kg/data/csv_file.hpp"

namespace kg {
namespace {

using Fields = std::vector<std::string>;

struct Separator {
  char const* name;
  unsigned char character;
};

constexpr Separator tabs{"tabs", '\t'};
constexpr Separator commas{"commas", ','};
constexpr Separator spaces{"spaces", ' '};

/// Splits one line with libcsv. It returns nothing if `quote` is used against the rules of CSV.
std::optional<Fields> parse_line(std::string const& line, Separator separator,
                                 unsigned char quote) {
  csv_parser parser{};
  csv_init(&parser, CSV_STRICT | CSV_STRICT_FINI);
  std::unique_ptr<csv_parser, void (*)(csv_parser*)> const owner{&parser, csv_free};
  csv_set_delim(&parser, separator.character);
  csv_set_quote(&parser, quote);
  // Between words, a tab ends a field too, and a run of blanks counts as one.
  bool const is_by_words = separator.character == ' ';
  if (is_by_words) csv_set_term_func(&parser, [](unsigned char c) { return c == '\t' ? 1 : 0; });

  auto const add = [](void* text, std::size_t size, void* fields) {
    static_cast<Fields*>(fields)->emplace_back(
        std::string_view{static_cast<char const*>(text), size});
  };
  Fields fields;
  fields.reserve(3);
  bool const is_whole =
      csv_parse(&parser, line.data(), line.size(), add, nullptr, &fields) == line.size();
  if (!is_whole || csv_fini(&parser, add, nullptr, &fields) != 0) {
    if (csv_error(&parser) == CSV_EPARSE) return std::nullopt;
    throw std::bad_alloc{};
  }
  if (is_by_words) std::erase(fields, "");
  return fields;
}

/// Few graphs are written by a CSV writer, so in a line such as `x r "cat"@en` quotes are text. No
/// line has a zero byte, so with that for a quote nothing is quoted.
Fields split(std::string const& line, Separator separator) {
  if (std::optional<Fields> fields = parse_line(line, separator, '"')) return std::move(*fields);
  return parse_line(line, separator, '\0').value_or(Fields{});
}

void read_lines(CsvFile& file) {
  constexpr std::size_t longest_line = 1 << 16;
  std::ifstream stream{file.path, std::ios::binary};
  std::error_code ignored;
  if (!stream || is_directory(file.path, ignored)) {
    throw sl::FileError("cannot read '", sl::printable(file.path.native()),
                        "': ", std::strerror(stream ? EISDIR : errno),
                        ". Give --data a folder with train.txt, valid.txt and test.txt.");
  }
  CsvRow row{1, {}};
  auto const end_line = [&] {
    // Files that have been joined have a byte order mark in the middle.
    if (row.text.starts_with("\xEF\xBB\xBF")) row.text.erase(0, 3);
    bool const is_comment = file.rows.empty() && row.text.starts_with("# ");
    if (!is_comment && row.text.find_first_not_of(" \t,") != std::string::npos)
      file.rows.push_back(row);
    ++row.number;
    row.text.clear();
  };
  for (std::streambuf& bytes = *stream.rdbuf(); bytes.sgetc() != EOF;) {
    auto const byte = static_cast<char>(bytes.sbumpc());
    if (byte == '\r' && bytes.sgetc() == '\n') continue;
    if (byte == '\0') file.fail(row.number, "has a zero byte, as UTF-16 does. Save it as UTF-8.");
    if (row.text.size() == longest_line)
      file.fail(row.number, "is over ", longest_line, " bytes long. Put one triple on each line.");
    if (byte == '\r' || byte == '\n') {
      end_line();
    } else {
      row.text.push_back(byte);
    }
  }
  end_line();
}

/// Splits every row, and returns how many have at least `least` fields.
std::size_t split_rows(CsvFile& file, Separator separator, std::size_t least) {
  file.separator = separator.name;
  std::size_t count = 0;
  for (CsvRow& row : file.rows) {
    row.fields = split(row.text, separator);
    count += row.fields.size() >= least ? 1 : 0;
  }
  return count;
}

/// "New York,in,United States" has three fields by its commas, and three others by its spaces.
void require_one_reading(CsvFile const& file) {
  auto const reads_both_ways = [](CsvRow const& row) {
    return row.fields.size() == 3 && split(row.text, spaces).size() == 3;
  };
  if (!std::ranges::all_of(file.rows, reads_both_ways)) return;
  for (CsvRow const& row : file.rows) {
    for (std::string const& field : row.fields) {
      if (field.find(' ') == std::string::npos) continue;
      file.fail(
          row.number,
          "is ambiguous: commas and spaces each part it into three names. Part them with tabs.");
    }
  }
}

/// A name would be another one on a line whose quotes are text than on the other lines.
void require_one_kind_of_quotes(CsvFile const& file, Separator separator) {
  for (CsvRow const& row : file.rows) {
    for (std::string const& field : row.fields) {
      bool const is_quoted = field.size() > 1 && field.starts_with('"') && field.ends_with('"');
      if (!is_quoted || parse_line(row.text, separator, '"')) continue;
      file.fail(row.number,
                "has a name in quotes beside a stray quote. Put each name that has a quote in "
                "quotes, and double its own.");
    }
  }
}

}  // namespace

CsvFile CsvFile::read(std::filesystem::path const& path) {
  CsvFile file{path};
  read_lines(file);
  // A file with fewer than three fields a line is split too, so that the error can name its fields.
  for (std::size_t const least : {3U, 2U, 0U}) {
    for (Separator const separator : {tabs, commas, spaces}) {
      if (2 * split_rows(file, separator, least) < file.rows.size()) continue;
      if (separator.character == commas.character) require_one_reading(file);
      require_one_kind_of_quotes(file, separator);
      return file;
    }
  }
  return file;
}

}  // namespace kg
