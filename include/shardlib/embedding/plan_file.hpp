#pragma once

#include <shardlib/core/json.hpp>
#include <shardlib/embedding/plan.hpp>

#include <algorithm>
#include <array>
#include <filesystem>
#include <functional>
#include <set>
#include <string>

// Plans as JSON, which people may write by hand. See docs/embeddings.md.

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

}  // namespace detail

/// Without the loads.
std::string to_json(EmbeddingPlan const& plan);

/// It replaces the file whole, or not at all. Call it on one rank.
/// @throws FileError if it cannot be written, or if `load_plan` would refuse it.
void save_plan(std::filesystem::path const& path, EmbeddingPlan const& plan);

/// Whether it suits some tables is checked when they are sharded.
/// @throws FileError that says what is wrong, and where.
EmbeddingPlan load_plan(std::filesystem::path const& path);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/plan_file.ipp>
#endif
