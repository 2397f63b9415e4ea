#pragma once

#include <shardlib/core/error.hpp>
#include <shardlib/core/json.hpp>
#include <shardlib/core/json_tree.hpp>

#include <algorithm>
#include <set>
#include <vector>

namespace shardlib::detail {

[[noreturn]] inline void refuse_json(std::string_view subject, std::string_view document,
                                     std::size_t at) {
  std::string_view const before = document.substr(0, at);
  std::size_t const column = before.size() - (before.rfind('\n') + 1) + 1;
  std::string const where =
      at >= document.size()
          ? "it ends too soon"
          : concat("see line ", std::ranges::count(before, '\n') + 1, ", column ", column);
  throw FileError(subject, " is not valid JSON in UTF-8: ", where, ". Mend or replace the file.");
}

/// Turns the parser's events into `JsonValue`s.
class JsonWalker {
 public:
  JsonWalker(std::string_view document, std::string_view subject, JsonVisitor const& visit)
      : document_{document}, subject_{subject}, visit_{&visit} {}

  bool null() { return emit(Kind::null); }
  bool boolean(bool value) { return emit(Kind::other, value ? "true" : "false"); }
  bool number_integer(std::int64_t value) { return emit(Kind::other, {}, 0, value); }
  bool number_unsigned(std::uint64_t value) { return emit(Kind::count, {}, value, value); }
  bool number_float(double value, std::string const& /*text*/) {
    return emit(Kind::other, {}, 0, value);
  }
  bool string(std::string const& text) { return emit(Kind::string, text); }
  bool binary(std::vector<std::uint8_t> const& /*bytes*/) { return emit(Kind::other); }
  bool start_object(std::size_t /*size*/) { return enter(Kind::object); }
  bool start_array(std::size_t /*size*/) { return enter(Kind::array); }
  bool end_object() { return leave(); }
  bool end_array() { return leave(); }

  bool key(std::string const& text) {
    path_.back() = text;
    return true;
  }

  bool parse_error(std::size_t bytes_read, std::string const& /*token*/,
                   std::exception const& /*error*/) {
    refuse_json(subject_, document_, std::max<std::size_t>(bytes_read, 1) - 1);
  }

 private:
  using Kind = JsonValue::Kind;

  bool emit(Kind kind, std::string_view text = {}, std::uint64_t count = 0,
            std::optional<double> number = {}) {
    (*visit_)({kind, path_, text, count, number});
    return true;
  }

  bool enter(Kind kind) {
    emit(kind);
    path_.emplace_back();
    return true;
  }

  bool leave() {
    path_.pop_back();
    return true;
  }

  std::string_view document_;
  std::string_view subject_;
  JsonVisitor const* visit_;
  std::vector<std::string> path_;
};

SHARDLIB_BODY void walk_json(std::string_view document, std::string_view subject,
                             JsonVisitor const& visit, std::size_t most_bytes) {
  std::size_t const zero = document.find('\0');  // which the parser would take for the end
  if (zero != std::string_view::npos) refuse_json(subject, document, zero);
  if (auto const fault = find_passed_limit(document, most_bytes)) {
    throw FileError(subject, ' ', *fault, ". Mend or replace the file.");
  }
  JsonWalker walker{document, subject, visit};
  Json::sax_parse(document.begin(), document.end(), &walker);
}

SHARDLIB_BODY void require_fit_for_tree(std::string_view document, std::string_view subject) {
  // There is room for `max_entries` objects of three members. Numbers in an array cost little.
  constexpr std::size_t most_allocations = 4 * max_entries + 16;
  auto const refuse = [&](std::string const& fault) {
    throw FileError(subject, " has ", fault, ". Mend or replace the file.");
  };
  std::vector<std::set<std::string>> keys;  // those of the open object at each depth
  std::size_t allocations = 0;
  walk_json(document, subject, [&](JsonValue const& value) {
    bool const has_key = !value.path.empty() && !value.path.back().empty();
    if ((has_key || !value.number) && ++allocations > most_allocations)
      refuse(concat("more than the limit of ", most_allocations,
                    " members, objects, arrays and strings"));
    keys.resize(value.path.size());
    if (has_key && !keys.back().insert(value.path.back()).second)
      refuse(concat("the key ", quote(value.path.back().substr(0, 80)), " twice in one object"));
  });
}

SHARDLIB_BODY std::string json_string(std::string_view text) {
  try {
    return Json(text).dump();
  } catch (Json::type_error const&) {
    throw UsageError(quote(text), " is not UTF-8, so it cannot be written as JSON. Rename it.");
  }
}

}  // namespace shardlib::detail
