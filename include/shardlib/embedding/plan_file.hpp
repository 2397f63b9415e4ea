#pragma once

#include <shardlib/core/json.hpp>
#include <shardlib/embedding/plan.hpp>

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>

// Plans as JSON, which people may write by hand. See docs/embeddings.md.

namespace shardlib {
namespace detail {

class PlanReader {
 public:
  explicit PlanReader(std::string subject) : subject_{std::move(subject)} {}

  EmbeddingPlan read(std::string_view document) {
    plan_.ranks = 0;
    walk_json(document, subject_, [&](JsonValue const& value) { take(value); });
    if (plan_.ranks == 0) refuse("lacks \"ranks\"");
    for (std::size_t i = 0; i < plan_.tables.size(); ++i) {
      if (plan_.tables[i].table.empty() || !has_sharding_[i])
        refuse("has a table without a \"name\" or a \"sharding\"");
    }
    return plan_;
  }

 private:
  using Kind = JsonValue::Kind;

  [[noreturn]] void refuse(std::string const& fault) const {
    throw FileError(subject_, ' ', fault, ". Mend it, or plan again.");
  }

  template <class T, std::size_t Count>
  T named(JsonValue const& value, std::array<std::string_view, Count> const& names) const {
    auto const found = std::ranges::find(names, value.text);
    if (found != names.end()) return static_cast<T>(found - names.begin());
    refuse(concat("has ", quote(value.text.substr(0, 80)), " where it needs one of ", join(names)));
  }

  void take(JsonValue const& value) {
    std::string const at = join(value.path, "/");
    auto const is = [&](char const* path, Kind kind) { return at == path && value.kind == kind; };
    bool const is_small = value.count <= 1U << 20;
    RowCodec& codec = at.starts_with("forward") ? plan_.forward : plan_.backward;
    if (is("version", Kind::count)) {
      if (value.count != 1)
        refuse(concat("is of version ", value.count, ", and this library reads version 1"));
    } else if (is("ranks", Kind::count) && is_small) {
      plan_.ranks = static_cast<int>(value.count);
    } else if (is("forward", Kind::string) || is("backward", Kind::string)) {
      codec.wire = named<Wire>(value, wire_names);
    } else if ((at == "forward_scale" || at == "backward_scale") && value.number) {
      codec.scale = static_cast<float>(std::clamp(*value.number, -1e38, 1e38));
    } else if (is("tables/", Kind::object) && value.path.size() == 2) {
      plan_.tables.emplace_back();
      has_sharding_.push_back(false);
    } else if (value.path.size() > 2 && !plan_.tables.empty()) {
      take_of_table(value, at, is_small);
    } else if (!(is("", Kind::object) && value.path.empty()) && !is("tables", Kind::array)) {
      refuse(concat("has a key or a value that a plan cannot, at ", quote(at.substr(0, 80))));
    }
  }

  void take_of_table(JsonValue const& value, std::string const& at, bool is_small) {
    TablePlan& table = plan_.tables.back();
    if (at == "tables//name" && value.kind == Kind::string) {
      table.table = value.text;
    } else if (at == "tables//sharding" && value.kind == Kind::string) {
      table.sharding = named<TableSharding>(value, table_sharding_names);
      has_sharding_.back() = true;
    } else if (at == "tables//ranks/" && value.kind == Kind::count && is_small) {
      table.ranks.push_back(static_cast<int>(value.count));
    } else if (at != "tables//ranks" || value.kind != Kind::array) {
      refuse(concat("has a key or a value that a table cannot, at ",
                    quote(value.path[2].substr(0, 80)), " of table ", plan_.tables.size()));
    }
  }

  std::string subject_;
  EmbeddingPlan plan_;
  std::vector<bool> has_sharding_;
};

}  // namespace detail

/// Without the loads.
inline std::string to_json(EmbeddingPlan const& plan) {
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

/// It replaces the file whole, or not at all. Call it on one rank.
inline void save_plan(std::filesystem::path const& path, EmbeddingPlan const& plan) {
  std::string const text = to_json(plan);
  std::string const draft = detail::concat(path.string(), ".draft-", ::getpid());
  std::ofstream file{draft, std::ios::binary};
  file << text;
  file.close();
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return;
  std::string const cause = detail::errno_text();
  std::remove(draft.c_str());
  throw FileError("cannot write the plan ", detail::quote(path.string()), ": ", cause,
                  ". Choose a writable folder.");
}

/// Whether it suits some tables is checked when they are sharded.
/// @throws FileError that says what is wrong, and where.
inline EmbeddingPlan load_plan(std::filesystem::path const& path) {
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
  return detail::PlanReader{subject}.read(text);
}

}  // namespace shardlib
