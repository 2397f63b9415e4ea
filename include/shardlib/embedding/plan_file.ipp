#pragma once

#include <shardlib/core/json.hpp>
#include <shardlib/core/json_tree.hpp>
#include <shardlib/embedding/plan_file.hpp>
#include <shardlib/storage/staging_folder.hpp>

#include <algorithm>
#include <limits>
#include <span>

namespace shardlib {
namespace detail {

/// Turns JSON into a plan. Each fault is a `FileError` that starts with `subject`.
struct PlanReader {
  static constexpr std::uint64_t max_ranks = 1 << 20;

  [[nodiscard]] EmbeddingPlan read(std::string_view text) const {
    require_fit_for_tree(text, subject);
    Json const root = Json::parse(text.begin(), text.end());
    if (!root.is_object()) refuse("is not a JSON object");
    // The version comes first, since a later one may have keys that this one does not know.
    if (auto const version = root.find("version"); version != root.end()) {
      int const number = whole_number(*version, 0, max_ranks, "'version'");
      if (number != 1)
        refuse(concat("is of version ", number, ", and this library reads version 1"));
    }
    EmbeddingPlan plan{.ranks = 0};
    for (auto const& [key, value] : members_of(root)) {
      RowCodec& codec = key.starts_with("forward") ? plan.forward : plan.backward;
      std::string const place = quote(key.substr(0, 80));
      if (key == "ranks") {
        plan.ranks = whole_number(value, 1, max_ranks, place);
      } else if (key == "forward" || key == "backward") {
        codec.wire = static_cast<Wire>(choice(value, wire_names, place));
      } else if ((key == "forward_scale" || key == "backward_scale") && value.is_number()) {
        constexpr double largest = std::numeric_limits<float>::max();
        codec.scale = static_cast<float>(std::clamp(value.get<double>(), -largest, largest));
      } else if (key == "tables" && value.is_array()) {
        if (value.size() > max_entries)
          refuse(concat("has more than the limit of ", max_entries, " tables"));
        for (Json const& each : value) plan.tables.push_back(table(each, plan.tables.size() + 1));
      } else if (key != "version") {
        refuse("has a key or a value that a plan cannot, at " + place);
      }
    }
    if (plan.ranks == 0) refuse("lacks \"ranks\"");
    return plan;
  }

  [[nodiscard]] TablePlan table(Json const& object, std::size_t number) const {
    if (!object.is_object()) refuse("has a table that is not a JSON object");
    TablePlan plan;
    for (auto const& [key, value] : members_of(object)) {
      std::string const place = concat(quote(key.substr(0, 80)), " of table ", number);
      if (key == "name" && value.is_string()) {
        plan.table = value.get_ref<std::string const&>();
        require_short_name(subject, plan.table);
      } else if (key == "sharding") {
        plan.sharding = static_cast<TableSharding>(choice(value, table_sharding_names, place));
      } else if (key == "column_blocks") {
        plan.column_blocks = whole_number(value, 1, max_ranks, place);
      } else if (key == "home") {
        plan.home = static_cast<TableHome>(choice(value, table_home_names, place));
      } else if (key == "cache_rows") {
        plan.cache_rows = whole_number<Index>(value, 0, std::numeric_limits<Index>::max(), place);
      } else if (key == "ranks" && value.is_array()) {
        for (Json const& rank : value)
          plan.ranks.push_back(whole_number(rank, 0, max_ranks - 1, place));
      } else {
        refuse("has a key or a value that a table cannot, at " + place);
      }
    }
    if (!plan.table.empty() && object.find("sharding") != object.end()) return plan;
    refuse(concat("lacks the \"name\" or the \"sharding\" of table ", number));
  }

  template <class Number = int>
  [[nodiscard]] Number whole_number(Json const& value, std::uint64_t low, std::uint64_t high,
                                    std::string_view place) const {
    auto const* const number =
        value.is_number_unsigned() ? value.get_ptr<std::uint64_t const*>() : nullptr;
    if (number != nullptr && low <= *number && *number <= high) return static_cast<Number>(*number);
    refuse(concat("needs a whole number from ", low, " to the limit of ", high, " at ", place));
  }

  /// The position of a string among `names`.
  [[nodiscard]] std::ptrdiff_t choice(Json const& value, std::span<std::string_view const> names,
                                      std::string_view place) const {
    std::string const text = value.is_string() ? value.get_ref<std::string const&>() : value.dump();
    auto const found = std::find(names.begin(), names.end(), text);
    if (found != names.end()) return found - names.begin();
    refuse(concat("has ", quote(text.substr(0, 80)), " at ", place, ", where it needs one of ",
                  join(names)));
  }

  static Json::object_t const& members_of(Json const& object) {
    return object.get_ref<Json::object_t const&>();
  }

  [[noreturn]] void refuse(std::string const& fault) const {
    throw FileError(subject, ' ', fault, ". Mend it, or plan again.");
  }

  std::string subject;
};

}  // namespace detail

SHARDLIB_BODY std::string to_json(EmbeddingPlan const& plan) {
  using detail::Json;
  Json root;
  root["version"] = 1;
  root["ranks"] = plan.ranks;
  auto const add_codec = [&](std::string const& key, RowCodec const& codec) {
    root[key] = std::string{to_string(codec.wire)};
    if (codec.scale != 1) root[key + "_scale"] = detail::json_number(codec.scale);
  };
  add_codec("forward", plan.forward);
  add_codec("backward", plan.backward);
  Json& tables = root["tables"] = Json(Json::value_t::array);
  for (TablePlan const& each : plan.tables) {
    detail::json_string(each.table);  // refuses bad UTF-8 by the table's name, as `dump` would not
    Json& table = tables[tables.size()];
    table["name"] = each.table;
    table["sharding"] = std::string{to_string(each.sharding)};
    table["ranks"] = each.ranks;
    if (each.column_blocks != 1) table["column_blocks"] = each.column_blocks;
    if (each.home != TableHome::memory) table["home"] = std::string{to_string(each.home)};
    if (each.cache_rows != 0) table["cache_rows"] = each.cache_rows;
  }
  return root.dump(2) + '\n';
}

SHARDLIB_BODY void save_plan(std::filesystem::path const& path, EmbeddingPlan const& plan) {
  std::string const text = to_json(plan);
  detail::PlanReader const reader{"the plan to be written to " + detail::quote_path(path)};
  static_cast<void>(reader.read(text));
  detail::publish_file(path, text);
}

SHARDLIB_BODY EmbeddingPlan load_plan(std::filesystem::path const& path) {
  detail::PlanReader const reader{"the plan " + detail::quote_path(path)};
  detail::File const file = detail::File::open(path);
  std::uint64_t const bytes = file.size();
  if (bytes > detail::max_json_bytes)
    reader.refuse("is past the limit of " + detail::describe_bytes(detail::max_json_bytes));
  return reader.read(file.read_text(0, bytes));
}

}  // namespace shardlib
