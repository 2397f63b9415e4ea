#include <shardlib/core/error.hpp>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <optional>
#include <span>

#include "kg/data/triples_file.hpp"

namespace kg {
namespace {

using Fields = std::vector<std::string>;

constexpr std::size_t longest_line = 1 << 16;
constexpr std::string_view blanks = " \t";

struct Line {
  std::size_t number;
  std::string text;
};

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

/// A spreadsheet's quotes keep separators in a name, where a doubled one stands for itself.
std::optional<std::string> take_quoted(std::string_view& text, std::string_view separators) {
  std::string name;
  for (std::size_t at = 1; text.starts_with('"') && at < text.size(); ++at) {
    bool const is_quote = text[at] == '"';
    at += is_quote ? 1 : 0;
    if (!is_quote || text.substr(at).starts_with('"')) {
      name += text[at];
      continue;
    }
    if (at < text.size() && separators.find(text[at]) == std::string_view::npos) break;
    text.remove_prefix(at);
    return name;
  }
  return std::nullopt;
}

struct Separator {
  char const* name;
  std::string_view characters;
  /// Whether several in a row count as one.
  bool merges;

  [[nodiscard]] Fields split(std::string_view text) const {
    Fields fields;
    for (; !text.empty(); text.remove_prefix(text.empty() ? 0 : 1)) {
      text.remove_prefix(std::min(text.find_first_not_of(merges ? blanks : " "), text.size()));
      if (auto quoted = take_quoted(text, characters)) {
        fields.push_back(std::move(*quoted));
        continue;
      }
      std::string_view const field = text.substr(0, text.find_first_of(characters));
      fields.emplace_back(trimmed(field));
      text.remove_prefix(field.size());
    }
    while (!fields.empty() && fields.back().empty()) fields.pop_back();
    return fields;
  }

  [[nodiscard]] bool fits(Line const& line) const {
    Fields const fields = split(line.text);
    return fields.size() == 3 && !fields[0].empty() && !fields[1].empty();
  }
};

constexpr Separator tabs{"tabs", "\t", false};
constexpr Separator commas{"commas", ",", false};
constexpr Separator spaces{"spaces", blanks, true};

class TriplesFile {
 public:
  explicit TriplesFile(std::filesystem::path path) : path_{std::move(path)} { read_lines(); }

  [[nodiscard]] Triples triples() const {
    if (lines_.empty()) return {};
    Separator const separator = choose_separator();
    std::vector<Triple> all;
    all.reserve(lines_.size());
    for (Line const& line : lines_) {
      Fields fields = separator.split(line.text);
      all.push_back({std::move(fields[0]), std::move(fields[1]), std::move(fields[2])});
    }
    return without_header(std::move(all));
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail(std::size_t line, Parts const&... cause) const {
    throw sl::FileError("line ", line, " of '", sl::printable(path_.native()), "' ", cause...);
  }

  void read_lines() {
    std::ifstream file{path_, std::ios::binary};
    std::error_code ignored;
    if (!file || is_directory(path_, ignored)) {
      throw sl::FileError("cannot read '", sl::printable(path_.native()),
                          "': ", std::strerror(file ? EISDIR : errno),
                          ". Give --data a folder with train.txt, valid.txt and test.txt.");
    }
    Line line{1, {}};
    for (std::streambuf& bytes = *file.rdbuf(); bytes.sgetc() != EOF;) {
      auto const byte = static_cast<char>(bytes.sbumpc());
      if (byte == '\r' && bytes.sgetc() == '\n') continue;
      if (byte == '\0') fail(line.number, "has a zero byte, as UTF-16 does. Save it as UTF-8.");
      if (line.text.size() == longest_line)
        fail(line.number, "is over ", longest_line, " bytes long. Put one triple on each line.");
      byte == '\r' || byte == '\n' ? end_line(line) : line.text.push_back(byte);
    }
    end_line(line);
  }

  /// Files that have been joined have a byte order mark in the middle.
  void end_line(Line& line) {
    if (line.text.starts_with("\xEF\xBB\xBF")) line.text.erase(0, 3);
    bool const is_comment = lines_.empty() && line.text.starts_with("# ");
    if (!is_comment && line.text.find_first_not_of(" \t,") != std::string::npos)
      lines_.push_back(line);
    line = {line.number + 1, {}};
  }

  /// The one that makes a triple of every line.
  [[nodiscard]] Separator choose_separator() const {
    auto const fitting = [&](Separator const& separator) {
      return std::ranges::count_if(lines_, [&](Line const& line) { return separator.fits(line); });
    };
    if (fitting(tabs) == std::ssize(lines_)) return tabs;
    std::array const all{tabs, commas, spaces};
    Separator const best =
        2 * fitting(tabs) > std::ssize(lines_) ? tabs : std::ranges::max(all, {}, fitting);
    for (Line const& line : lines_) {
      if (best.fits(line)) continue;
      Fields const fields = best.split(line.text);
      fail(line.number, "has ", fields.size() - std::ranges::count(fields, ""), " names parted by ",
           best.name, ": '", sl::printable(line.text.substr(0, 200)),
           "'. Give a head, a relation and a tail, parted in the same way on every line.");
    }
    if (best.characters == commas.characters && fitting(spaces) == std::ssize(lines_))
      require_no_spaces_in_names();
    return best;
  }

  void require_no_spaces_in_names() const {
    for (Line const& line : lines_) {
      for (std::string const& name : commas.split(line.text)) {
        if (name.find(' ') == std::string::npos) continue;
        fail(line.number, "is ambiguous: commas and spaces each part it into three names. ",
             "Part them with tabs.");
      }
    }
  }

  [[nodiscard]] Triples without_header(std::vector<Triple> all) const {
    Triple const first = all.front();
    std::array<std::size_t, 3> places{3, 3, 3};
    for (std::size_t i = 0; i < first.size(); ++i) {
      if (auto const column = column_named(first[i])) places.at(*column) = i;
    }
    if (std::ranges::max(places) == 3) return {std::move(all)};
    std::erase(all, first);
    std::size_t const relation = places[1];
    if (std::ranges::any_of(all, [&](Triple const& t) { return t[relation] == first[relation]; })) {
      fail(lines_.front().number, "is ambiguous: it looks like a header, but other lines have '",
           sl::printable(first[relation]),
           "' as their relation. Remove it, or if it is a triple, move it down.");
    }
    for (Triple& triple : all) triple = {triple[places[0]], triple[places[1]], triple[places[2]]};
    return {std::move(all), true, !std::ranges::is_sorted(places)};
  }

  std::filesystem::path path_;
  std::vector<Line> lines_;
};

}  // namespace

std::optional<std::size_t> column_named(std::string word) {
  static constexpr std::array<std::string_view, 3> headings{
      " head h subject subj s source src from entity1 e1 node1 lhs ",
      " relation r predicate pred p rel relationship edge type label property ",
      " tail t object obj o target destination dst dest to entity2 e2 node2 rhs "};
  std::erase_if(word, [](unsigned char c) { return std::ispunct(c) != 0 || c == ' '; });
  for (char& c : word) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  for (std::string_view const suffix : {"id", "name", "entity", "node", "type"}) {
    if (word.ends_with(suffix) && word != suffix) word.resize(word.size() - suffix.size());
  }
  for (std::size_t column = 0; column < headings.size(); ++column) {
    if (headings[column].find(' ' + word + ' ') != std::string_view::npos) return column;
  }
  return std::nullopt;
}

Triples read_triples(std::filesystem::path const& path) { return TriplesFile{path}.triples(); }

}  // namespace kg
