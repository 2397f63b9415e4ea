#include <algorithm>
#include <cctype>
#include <string_view>

#include "kg/data/csv_file.hpp"
#include "kg/data/triples_file.hpp"

namespace kg {
namespace {

using Places = std::array<std::size_t, 3>;

/// The headers that need no flag. `--columns` takes the first one's words.
constexpr std::array<std::array<std::string_view, 3>, 5> usual_headers{
    {{"head", "relation", "tail"},
     {"subject", "predicate", "object"},
     {"source", "relation", "target"},
     {"h", "r", "t"},
     {"s", "p", "o"}}};
constexpr auto roles = usual_headers[0];

bool is_same_word(std::string_view a, std::string_view b) {
  auto const lower = [](unsigned char c) { return std::tolower(c); };
  return std::ranges::equal(a, b, {}, lower, lower);
}

/// Where three words are among `fields`, if each is there once, in any letter case.
template <class Words>
std::optional<Places> places_of(Words const& words, std::vector<std::string> const& fields) {
  Places places{};
  for (std::size_t role = 0; role < places.size(); ++role) {
    auto const matches = [&](std::string const& field) { return is_same_word(field, words[role]); };
    if (std::ranges::count_if(fields, matches) != 1) return std::nullopt;
    places[role] = std::ranges::find_if(fields, matches) - fields.begin();
  }
  return places;
}

std::string excerpt_of(CsvRow const& row) {
  return '\'' + sl::printable(row.text.substr(0, 200)) + '\'';
}

/// The columns that the first line of a file gives, if that is a header.
std::optional<Columns> header_of(CsvFile const& file, std::optional<Columns> const& given) {
  CsvRow const& first = file.rows.front();
  if (given && given->headings) {
    Triple const& words = *given->headings;
    if (auto const places = places_of(words, first.fields))
      return Columns{*places, first.fields.size()};
    file.fail(first.number, "is ", excerpt_of(first),
              ", but --columns needs a header with each of '",
              sl::printable(words[0] + "', '" + words[1] + "' and '" + words[2]),
              "' once. Give every file that header, or mend the flag.");
  }
  for (auto const& words : usual_headers) {
    auto const places = places_of(words, first.fields);
    if (!places) continue;
    if (given && given->places != *places) {
      file.fail(first.number, "is the header ", excerpt_of(first),
                ", which has another order than --columns. Make them agree.");
    }
    if (given) return given;
    // A further column may be a label that marks false edges, so it is never dropped unasked.
    if (std::ranges::max(*places) < places->size()) return Columns{*places};
    file.fail(first.number, "is the header ", excerpt_of(first),
              ", which has more than three columns. To pass over the others, give --columns head=",
              words[0], ",relation=", words[1], ",tail=", words[2], '.');
  }
  return std::nullopt;
}

Triple take_triple(CsvFile const& file, CsvRow& row, Columns const& columns) {
  std::vector<std::string>& fields = row.fields;
  while (fields.size() > columns.count && fields.back().empty()) fields.pop_back();
  if (fields.size() != columns.count) {
    file.fail(
        row.number, "has ", fields.size(), fields.size() == 1 ? " field" : " fields parted by ",
        fields.size() == 1 ? "" : file.separator, ", and not ", columns.count, ": ",
        excerpt_of(row),
        fields.size() > columns.count
            ? ". If the file has more columns, name them all, as in --columns "
              "head,relation,tail,weight. If a name has the separator, put it in double quotes."
            : ". Part the fields of every line in the same way, by tabs, commas or spaces.");
  }
  Triple triple;
  for (std::size_t role = 0; role < triple.size(); ++role) {
    triple[role] = std::move(fields[columns.places[role]]);
    if (!triple[role].empty()) continue;
    file.fail(row.number, "has an empty ", roles[role], ": ", excerpt_of(row),
              ". Fill it in, or remove the line.");
  }
  return triple;
}

}  // namespace

Columns Columns::parse(std::vector<std::string> const& words) {
  std::vector<std::string> keys;
  std::vector<std::string> values;
  for (std::string const& word : words) {
    std::size_t const equals = word.find('=');
    keys.push_back(word.substr(0, equals));
    if (equals != std::string::npos) values.push_back(word.substr(equals + 1));
  }
  if (auto const places = places_of(roles, keys)) {
    if (values.empty()) return {*places, words.size()};
    if (words.size() == roles.size() && values.size() == roles.size()) {
      auto const [head, relation, tail] = *places;
      Triple const headings{values[head], values[relation], values[tail]};
      if (places_of(headings, values)) return {.headings = headings};
    }
  }
  throw sl::UsageError(
      "--columns needs head, relation and tail, once each. Name a file's columns in order, as in "
      "head,tail,relation,weight, or give three words of its header, as in "
      "head=drug,relation=effect,tail=gene.");
}

Triples read_triples(std::filesystem::path const& path, std::optional<Columns> const& given) {
  CsvFile file = CsvFile::read(path);
  if (file.rows.empty()) return {};
  std::optional<Columns> const header = header_of(file, given);
  Columns const columns = header.value_or(given.value_or(Columns{}));
  Triples triples{
      {}, file.rows.front().number, header.has_value(), !std::ranges::is_sorted(columns.places)};
  triples.all.reserve(file.rows.size());
  for (CsvRow& row : file.rows) triples.all.push_back(take_triple(file, row, columns));
  if (!header) return triples;

  Triple const words = triples.all.front();
  std::erase(triples.all, words);  // files that have been joined repeat their header
  auto const has_its_relation = [&](Triple const& triple) { return triple[1] == words[1]; };
  if ((given && given->headings) || std::ranges::none_of(triples.all, has_its_relation))
    return triples;
  file.fail(triples.first_line, "is ambiguous: it looks like a header, but other lines have '",
            sl::printable(words[1]),
            "' as their relation. Remove it, or if it is a triple, move it down.");
}

}  // namespace kg
