#pragma once

#include <shardlib/core/json.hpp>
#include <shardlib/core/json_limits.hpp>
#include <shardlib/embedding/plan_file.hpp>

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <functional>
#include <limits>
#include <set>

namespace shardlib {
namespace detail {

class PlanReader {
 public:
  /// @throws FileError that starts with `subject`.
  static EmbeddingPlan read(std::string_view document, std::string const& subject);

 private:
  using Kind = JsonValue::Kind;
  using Keys = std::set<std::string, std::less<>>;
  static constexpr std::uint64_t max_ranks = 1 << 20;

  explicit PlanReader(std::string subject) : subject_{std::move(subject)} {}

  /// Nothing nests but the tables, and a table's ranks.
  void take(JsonValue const& value);
  void take_setting(JsonValue const& value);
  void begin_table(JsonValue const& value);
  void take_field(TablePlan& table, JsonValue const& value);
  void finish_table() const;
  void require_first(Keys& keys, JsonValue const& value) const;
  [[nodiscard]] int number_from(std::uint64_t low, std::uint64_t high,
                                JsonValue const& value) const;

  template <class T, std::size_t Count>
  T named(JsonValue const& value, std::array<std::string_view, Count> const& names) const {
    auto const found = std::ranges::find(names, value.text);
    if (found != names.end()) return static_cast<T>(found - names.begin());
    refuse(concat("has ", quote(value.text.substr(0, 80)), " at ", place_of(value),
                  ", where it needs one of ", join(names)));
  }

  [[nodiscard]] std::string place_of(JsonValue const& value) const;
  [[noreturn]] void refuse(std::string const& fault) const;

  std::string subject_;
  EmbeddingPlan plan_;
  /// Those seen so far, in the plan and in its last table.
  Keys keys_;
  Keys table_keys_;
};

SHARDLIB_BODY EmbeddingPlan PlanReader::read(std::string_view document,
                                             std::string const& subject) {
  PlanReader reader{subject};
  walk_json(document, subject, [&](JsonValue const& value) { reader.take(value); });
  reader.finish_table();
  if (!reader.keys_.contains("ranks")) reader.refuse("lacks \"ranks\"");
  return std::move(reader.plan_);
}

SHARDLIB_BODY void PlanReader::take(JsonValue const& value) {
  if (value.path.empty()) {
    if (value.kind != Kind::object) refuse("is not a JSON object");
  } else if (value.path.size() == 1) {
    take_setting(value);
  } else if (value.path.size() == 2) {
    begin_table(value);
  } else if (value.path.size() == 3) {
    take_field(plan_.tables.back(), value);
  } else {
    plan_.tables.back().ranks.push_back(number_from(0, max_ranks - 1, value));
  }
}

SHARDLIB_BODY void PlanReader::take_setting(JsonValue const& value) {
  std::string_view const key = value.path[0];
  RowCodec& codec = key.starts_with("forward") ? plan_.forward : plan_.backward;
  if (key == "version" && value.kind == Kind::count) {
    if (value.count != 1)
      refuse(concat("is of version ", value.count, ", and this library reads version 1"));
  } else if (key == "ranks") {
    plan_.ranks = number_from(1, max_ranks, value);
  } else if (key == "forward" || key == "backward") {
    codec.wire = named<Wire>(value, wire_names);
  } else if ((key == "forward_scale" || key == "backward_scale") && value.number) {
    constexpr double largest = std::numeric_limits<float>::max();
    codec.scale = static_cast<float>(std::clamp(*value.number, -largest, largest));
  } else if (key != "tables" || value.kind != Kind::array) {
    refuse("has a key or a value that a plan cannot, at " + place_of(value));
  }
  require_first(keys_, value);
}

SHARDLIB_BODY void PlanReader::begin_table(JsonValue const& value) {
  finish_table();
  if (value.kind != Kind::object) refuse("has a table that is not a JSON object");
  if (plan_.tables.size() == max_entries)
    refuse(concat("has more than the limit of ", max_entries, " tables"));
  plan_.tables.emplace_back();
  table_keys_.clear();
}

SHARDLIB_BODY void PlanReader::take_field(TablePlan& table, JsonValue const& value) {
  std::string_view const key = value.path[2];
  if (key == "name" && value.kind == Kind::string) {
    require_short_name(subject_, value.text);
    table.table = value.text;
  } else if (key == "sharding") {
    table.sharding = named<TableSharding>(value, table_sharding_names);
  } else if (key != "ranks" || value.kind != Kind::array) {
    refuse("has a key or a value that a table cannot, at " + place_of(value));
  }
  require_first(table_keys_, value);
}

SHARDLIB_BODY void PlanReader::finish_table() const {
  if (plan_.tables.empty()) return;
  if (!plan_.tables.back().table.empty() && table_keys_.contains("sharding")) return;
  refuse(concat("lacks the \"name\" or the \"sharding\" of table ", plan_.tables.size()));
}

SHARDLIB_BODY void PlanReader::require_first(Keys& keys, JsonValue const& value) const {
  if (!keys.insert(value.path.back()).second) refuse(concat("has ", place_of(value), " twice"));
}

SHARDLIB_BODY int PlanReader::number_from(std::uint64_t low, std::uint64_t high,
                                          JsonValue const& value) const {
  if (value.kind == Kind::count && low <= value.count && value.count <= high)
    return static_cast<int>(value.count);
  refuse(concat("needs a whole number from ", low, " to the limit of ", high, " at ",
                place_of(value)));
}

SHARDLIB_BODY std::string PlanReader::place_of(JsonValue const& value) const {
  if (value.path.size() == 1) return quote(value.path[0].substr(0, 80));
  return concat(quote(value.path[2].substr(0, 80)), " of table ", plan_.tables.size());
}

SHARDLIB_BODY void PlanReader::refuse(std::string const& fault) const {
  throw FileError(subject_, ' ', fault, ". Mend it, or plan again.");
}

}  // namespace detail

SHARDLIB_BODY std::string to_json(EmbeddingPlan const& plan) {
  using detail::concat;
  std::string text = concat("{\n  \"version\": 1,\n  \"ranks\": ", plan.ranks);
  for (auto const& [key, codec] :
       {std::pair{"forward", plan.forward}, std::pair{"backward", plan.backward}}) {
    text += concat(",\n  \"", key, "\": \"", codec.wire, '"');
    if (codec.scale != 1) text += concat(",\n  \"", key, "_scale\": ", codec.scale);
  }
  text += ",\n  \"tables\": [";
  for (TablePlan const& each : plan.tables) {
    text += concat(&each == plan.tables.data() ? "" : ",",
                   "\n    {\"name\": ", detail::json_string(each.table), ", \"sharding\": \"",
                   each.sharding, "\", \"ranks\": [", detail::join(each.ranks), "]}");
  }
  return text + "\n  ]\n}\n";
}

SHARDLIB_BODY void save_plan(std::filesystem::path const& path, EmbeddingPlan const& plan) {
  std::string const text = to_json(plan);
  detail::PlanReader::read(text, "the plan to be written to " + detail::quote(path.string()));
  // A rename would replace a link, a pipe or a device, so those are written through.
  std::error_code ignored;
  auto const status = symlink_status(path, ignored);
  bool const is_direct = exists(status) && !is_regular_file(status);
  std::string const draft =
      is_direct ? path.string() : detail::concat(path.string(), ".draft-", ::getpid());
  std::ofstream file{draft, std::ios::binary};
  file << text;
  file.close();
  if (file && (is_direct || std::rename(draft.c_str(), path.c_str()) == 0)) return;
  std::string const cause = detail::errno_text();
  if (!is_direct) std::remove(draft.c_str());
  throw FileError("cannot write the plan ", detail::quote(path.string()), ": ", cause,
                  ". Choose a writable folder.");
}

SHARDLIB_BODY EmbeddingPlan load_plan(std::filesystem::path const& path) {
  std::string const subject = "the plan " + detail::quote(path.string());
  std::error_code error;
  std::uintmax_t const bytes = std::filesystem::file_size(path, error);
  if (error)
    throw FileError("cannot read ", subject, ": ", error.message(), ". Give a plan's file.");
  if (bytes > detail::max_json_bytes) {
    throw FileError(subject, " is past the limit of ",
                    detail::describe_bytes(detail::max_json_bytes), ". Give a plan's file.");
  }
  std::string text(bytes, '\0');
  if (!std::ifstream{path, std::ios::binary}.read(text.data(), std::ssize(text))) {
    throw FileError("cannot read ", subject, ": ", detail::errno_text(),
                    ". Check its permissions.");
  }
  return detail::PlanReader::read(text, subject);
}

}  // namespace shardlib
