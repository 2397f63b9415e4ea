#pragma once

#include <shardlib/embedding/plan.hpp>

#include <algorithm>
#include <array>
#include <cstdio>
#include <utility>

namespace shardlib {

namespace detail {

SHARDLIB_BODY std::string describe_ranks(std::span<int const> ranks) {
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(last == first ? concat(ranks[first]) : concat(ranks[first], '-', ranks[last]));
  }
  return join(runs);
}

SHARDLIB_BODY std::string megabytes(double bytes) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), bytes < 1e8 ? "%.3g MB" : "%.0f MB", bytes / 1e6);
  return text.data();
}

inline std::string describe_sharding(TablePlan const& plan) {
  if (plan.column_blocks == 1) return concat(plan.sharding);
  return concat(plan.sharding, ", ", plan.column_blocks, " across");
}

inline std::string describe_home(TablePlan const& plan) {
  if (plan.home == TableHome::memory) return concat(plan.home);
  return concat(plan.home, ", with ", plan.cache_rows, " rows of each block in a cache");
}

inline std::string columns_of(std::vector<std::array<std::string, 5>> const& rows) {
  std::array<std::size_t, 5> widths{};
  for (auto const& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (auto const& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      text += row[i] + std::string(widths[i] + 2 - row[i].size(), ' ');
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

SHARDLIB_BODY void require_sound(RowCodec const& codec) {
  bool const takes_scale =
      codec.wire == Wire::fp16 || codec.wire == Wire::bf16 || codec.wire == Wire::fp8;
  if (takes_scale ? is_finite(codec.scale) && codec.scale > 0 : codec.scale == 1) return;
  throw UsageError(
      "a codec of ", codec.wire, " has the scale ", codec.scale,
      takes_scale ? ". Use a finite number above 0." : ". It takes none, so leave that at 1.");
}

SHARDLIB_BODY std::vector<TablePlan const*> match(Tables const& tables, EmbeddingPlan const& plan) {
  std::vector<TablePlan const*> matched(tables.all().size());
  for (TablePlan const& each : plan.tables) {
    auto const index = tables.find_table(each.table);
    if (index && std::exchange(matched[*index], &each) == nullptr) continue;
    throw UsageError("the plan has the table ", quote(each.table),
                     index ? " twice" : ", which is not declared", ". Plan again, or mend it.");
  }
  for (std::size_t i = 0; i < matched.size(); ++i) {
    if (matched[i] != nullptr) continue;
    throw UsageError("the plan lacks the table ", quote(tables.all()[i].name),
                     ". Plan again, or add it.");
  }
  require_sound(plan.forward);
  require_sound(plan.backward);
  return matched;
}

}  // namespace detail

SHARDLIB_BODY std::string to_string(EmbeddingPlan const& plan) {
  using detail::concat;
  bool const shows_homes = std::ranges::any_of(
      plan.tables, [](TablePlan const& each) { return each.home != TableHome::memory; });
  std::vector<std::array<std::string, 5>> rows{
      {"table", "sharding", "ranks", shows_homes ? "home" : ""}};
  for (TablePlan const& each : plan.tables) {
    rows.push_back({printable(each.table), detail::describe_sharding(each),
                    each.ranks.empty() ? "all" : detail::describe_ranks(each.ranks),
                    shows_homes ? detail::describe_home(each) : ""});
  }
  auto const codec = [](RowCodec const& of) {
    return concat(of.wire, of.scale == 1 ? "" : concat(" x ", of.scale));
  };
  std::string text =
      detail::columns_of(rows) + concat("rows travel in ", codec(plan.forward),
                                        ", and gradients in ", codec(plan.backward), '\n');
  if (plan.loads.empty()) return text;
  rows = {{"rank", "tables", "lookups", "ms", shows_homes ? "homes" : ""}};
  for (RankLoad const& load : plan.loads) {
    std::array<char, 32> cost{};
    std::snprintf(cost.data(), cost.size(), "%.4g", load.cost_ms);
    rows.push_back({concat(rows.size() - 1),
                    detail::megabytes(static_cast<double>(load.table_bytes)),
                    detail::megabytes(static_cast<double>(load.lookup_bytes)), cost.data(),
                    shows_homes ? detail::megabytes(static_cast<double>(load.home_bytes)) : ""});
  }
  return text + detail::columns_of(rows);
}

SHARDLIB_BODY bool operator==(EmbeddingPlan const& a, EmbeddingPlan const& b) {
  return a.ranks == b.ranks && a.tables == b.tables && a.forward == b.forward &&
         a.backward == b.backward;
}

}  // namespace shardlib
