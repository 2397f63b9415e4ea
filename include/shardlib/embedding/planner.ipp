#pragma once

#include <shardlib/embedding/planner.hpp>
#include <shardlib/embedding/sharding_search.hpp>
#include <shardlib/embedding/table_layout.hpp>

#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace shardlib {
namespace detail {

/// Decides which tables leave memory, has their shardings searched, and sizes their caches.
class Planner {
 public:
  Planner(Tables const& tables, PlannerOptions const& options)
      : tables_{tables}, model_{options}, capacity_{model_.capacity()} {
    for (Table const& table : tables.all()) {
      inside_.push_back(choices_for(table, TableHome::memory));
      outside_.push_back(choices_for(table, model_.outer_home()));
      require_home(table, !inside_.back().empty(), !outside_.back().empty());
    }
  }

  [[nodiscard]] EmbeddingPlan plan() const {
    PlannerOptions const& options = model_.options();
    if (capacity_.memory < 0) {
      throw OutOfMemoryError("the dense model leaves no memory for tables: it takes ",
                             megabytes(static_cast<double>(options.dense_bytes)),
                             " of each rank's ",
                             megabytes(capacity_.memory + static_cast<double>(options.dense_bytes)),
                             ", so a rank is short by ", megabytes(-capacity_.memory),
                             ". Lower the reservation, or shard it further.");
    }
    std::optional<Proposal> best = search({}, capacity_).best();
    if (!best && capacity_.home > 0) best = search(fewest_to_move(), capacity_).best();
    if (!best) throw failure();

    EmbeddingPlan made{options.ranks, {}, options.forward, options.backward};
    Partitioner const partition{model_, *best, capacity_};
    for (std::size_t t = 0; ShardingChoice const* const choice : *best) {
      PlannedBlock const& block = choice->planned;
      int const across =
          block.sharding == TableSharding::grid ? static_cast<int>(choice->copies) : 1;
      made.tables.push_back({tables_.all()[t].name, block.sharding, partition.ranks_of(t), across,
                             block.home, block.cache_rows});
      ++t;
    }
    made.loads = estimate_loads(tables_, made, options);
    grow_caches(*best, made);
    return made;
  }

 private:
  /// Indices into the tables.
  using Selection = std::vector<std::size_t>;

  /// More bytes than any tables have. Engines that build with fast maths have no infinity.
  static constexpr double endless = 1e40;
  static constexpr char const* folder_remedy =
      "Give the tables a folder, or give disk_bytes to plan without ranks.";

  /// Its cache is the one that the constraints set, or else the least.
  [[nodiscard]] ShardingChoice choice_of(Table const& table, TableSharding sharding,
                                         TableHome home) const {
    using enum TableSharding;
    Index const ranks = model_.options().ranks;
    Index const cuts = sharding == row_wise                             ? ranks
                       : sharding == table_row_wise || sharding == grid ? model_.ranks_per_host()
                                                                        : 1;
    Index const rows = ceil_div(table.rows, cuts);
    Index const width = sharding == column_wise || sharding == table_column_wise || sharding == grid
                            ? column_block_width(table.width, table.constraints.min_partition)
                            : table.width;
    PlannedBlock block{sharding, rows, width, ceil_div(table.rows, rows), home};
    if (home != TableHome::memory)
      block.cache_rows = table.constraints.cache_rows.value_or(model_.least_cache(table, block));
    PlannedBlock last = block;
    last.rows = table.rows - (block.row_blocks - 1) * rows;
    Index const copies = sharding == data_parallel ? ranks : table.width / width;
    return {block, copies, model_.load_of(table, block), model_.load_of(table, last),
            model_.sender_bytes(table, block.row_blocks, copies, sharding == data_parallel)};
  }

  /// It is empty if the table cannot have that home.
  [[nodiscard]] std::vector<ShardingChoice> choices_for(Table const& table, TableHome home) const {
    using enum TableSharding;
    std::vector<TableHome> const& homes = table.constraints.homes;
    std::vector<TableSharding> const& allowed = table.constraints.shardings;
    std::vector<ShardingChoice> choices;
    if (!homes.empty() && std::ranges::count(homes, home) == 0) return choices;
    for (auto const sharding : {table_wise, row_wise, column_wise, table_row_wise, data_parallel,
                                table_column_wise, grid}) {
      bool const is_asked_for = std::ranges::count(allowed, sharding) > 0;
      if (!is_asked_for && (!allowed.empty() || sharding == table_column_wise || sharding == grid))
        continue;
      ShardingChoice const choice = choice_of(table, sharding, home);
      if (table.open_ids && (!suits_open_ids(sharding) || choice.planned.rows > most_open_rows))
        continue;
      // Unless it is asked for, a choice that comes to the same as another is left out.
      bool const is_repeat =
          sharding != table_wise &&
          (choice.blocks() == 1 ||
           (sharding == table_row_wise && model_.ranks_per_host() == model_.options().ranks));
      if (is_asked_for || !is_repeat) choices.push_back(choice);
    }
    if (!choices.empty()) return choices;
    throw UsageError("the table ", quote(table.name),
                     " has open ids, so it must be table_wise, row_wise or "
                     "table_row_wise, in blocks of at most ",
                     Index{most_open_rows}, " rows. Allow row_wise, or use more ranks.");
  }

  [[nodiscard]] bool lacks_folder() const {
    return !model_.options().on_gpu && !model_.options().disk_bytes;
  }

  void require_home(Table const& table, bool may_stay, bool may_leave) const {
    if (may_stay || (may_leave && !lacks_folder())) return;
    throw UsageError("the constraints of the table ", quote(table.name), " allow only the homes [",
                     join(table.constraints.homes), "]. ",
                     may_leave ? folder_remedy
                               : concat("On a ", model_.options().on_gpu ? "GPU" : "CPU",
                                        ", allow memory or ", model_.outer_home(), '.'));
  }

  /// Among plans in which these tables leave memory, beside those that their constraints keep out.
  [[nodiscard]] ShardingSearch search(std::span<std::size_t const> moved,
                                      TableRoom capacity) const {
    ShardingSearch::Choices choices;
    for (std::size_t t = 0; t < inside_.size(); ++t)
      choices.emplace_back(inside_[t].empty() ? outside_[t] : inside_[t]);
    for (std::size_t const t : moved) choices[t] = outside_[t];
    return {model_, std::move(choices), capacity};
  }

  /// The tables that would free memory by leaving it, as far as ranks with `home` bytes each can
  /// hold them. First come those that fit no rank at all, and then the rest from the largest down.
  [[nodiscard]] Selection movable(double home) const {
    auto const least = [](std::vector<ShardingChoice> const& choices, auto measure) {
      return std::invoke(measure, *std::ranges::min_element(choices, {}, measure));
    };
    auto const size_of_table = [&](std::size_t t) {
      return choice_of(tables_.all()[t], TableSharding::table_wise, TableHome::memory)
          .block.table_bytes;
    };
    double left = home * model_.options().ranks;
    std::vector<std::tuple<bool, double, std::size_t>> order;
    for (std::size_t t = 0; t < inside_.size(); ++t) {
      if (inside_[t].empty()) left -= size_of_table(t);
      if (inside_[t].empty() || outside_[t].empty()) continue;
      double const bytes = least(inside_[t], &ShardingChoice::block_bytes);
      if (least(outside_[t], &ShardingChoice::block_bytes) < bytes)
        order.emplace_back(bytes <= capacity_.memory, -size_of_table(t), t);
    }
    std::ranges::sort(order);
    Selection found;
    for (auto const& [fits_a_rank, minus_bytes, t] : order) {
      if (left + minus_bytes < 0) continue;
      left += minus_bytes;
      found.push_back(t);
    }
    return found;
  }

  /// The shortest start of `movable` that frees enough memory, less the tables that can then stay.
  [[nodiscard]] Selection fewest_to_move() const {
    Selection moved = movable(capacity_.home);
    auto const suffices = [&](std::span<std::size_t const> these) {
      return search(these, {capacity_.memory, endless}).fits_plainly();
    };
    auto const last = std::partition_point(moved.begin(), moved.end(), [&](std::size_t const& t) {
      return !suffices({moved.data(), &t + 1});
    });
    if (last == moved.end()) return moved;
    moved.erase(last + 1, moved.end());
    // A large table may have been moved in vain, for want of a small one that could not be cut.
    constexpr std::size_t most_tries = 16;
    for (std::size_t tries = std::min(moved.size() - 1, most_tries); tries-- > 0;) {
      Selection fewer = moved;
      fewer.erase(fewer.begin() + static_cast<std::ptrdiff_t>(tries));
      if (suffices(fewer)) moved = std::move(fewer);
    }
    return moved;
  }

  /// Takes each cache whose size is not set towards a tenth of its block. The caches of a rank
  /// share its spare memory, and each goes as far as its fullest rank lets it.
  void grow_caches(Proposal const& proposal, EmbeddingPlan& plan) const {
    EmbeddingPlan wanted = plan;
    for (std::size_t t = 0; t < proposal.size(); ++t) {
      PlannedBlock const& block = proposal[t]->planned;
      if (block.home != TableHome::memory && !tables_.all()[t].constraints.cache_rows)
        wanted.tables[t].cache_rows = std::max(block.cache_rows, block.rows / 10);
    }
    if (wanted == plan) return;
    std::vector<double> shares;
    for (std::size_t rank = 0;
         RankLoad const& load : estimate_loads(tables_, wanted, model_.options())) {
      auto const least = static_cast<double>(plan.loads[rank++].bytes());
      auto const most = static_cast<double>(load.bytes());
      constexpr double rounding = 2;  // the two parts of a load are rounded down
      shares.push_back(most + rounding <= capacity_.memory
                           ? 1
                           : std::max(capacity_.memory - least - rounding, 0.0) /
                                 (most - least + rounding));
    }
    double const share_of_all = std::ranges::min(shares);
    for (std::size_t t = 0; t < proposal.size(); ++t) {
      TablePlan& each = plan.tables[t];
      double share = each.ranks.empty() ? share_of_all : 1;
      for (int const rank : each.ranks)
        share = std::min(share, shares[static_cast<std::size_t>(rank)]);
      each.cache_rows += static_cast<Index>(
          share * static_cast<double>(wanted.tables[t].cache_rows - each.cache_rows));
    }
    plan.loads = estimate_loads(tables_, plan, model_.options());
  }

  /// The bytes that a rank lacks of one part of its `room`, to a thousandth, for a proposal that
  /// enough of that part would let fit.
  [[nodiscard]] double shortfall(Proposal const& proposal, TableRoom room,
                                 double TableRoom::* part) const {
    double const given = room.*part;
    auto const fits = [&](double bytes) {
      room.*part = bytes;
      return Partitioner{model_, proposal, room}.cost().has_value();
    };
    double low = given;
    double high = low + 1;
    while (!fits(high)) low = std::exchange(high, 2 * high);
    while (high - low > 1 + (high - given) / 1000) {
      double const middle = (low + high) / 2;
      if (middle == low || middle == high) break;
      (fits(middle) ? high : low) = middle;
    }
    return high - given;
  }

  [[nodiscard]] OutOfMemoryError failure() const {
    Proposal const finest = search({}, capacity_).finest();
    if (!Partitioner{model_, finest, {endless, capacity_.home}}.cost()) {
      return OutOfMemoryError(
          "the tables that their constraints keep out of memory do not fit the ",
          megabytes(capacity_.home), " of ", model_.outer_medium(),
          " that a rank has for them. The fullest is short by ",
          megabytes(shortfall(finest, {endless, capacity_.home}, &TableRoom::home)),
          ". Give it more, allow row_wise, or use more ranks.");
    }
    return OutOfMemoryError(describe_shortfall(finest), describe_homes());
  }

  /// Why the tables do not fit while all stay in memory that may.
  [[nodiscard]] std::string describe_shortfall(Proposal const& finest) const {
    auto const ranks = static_cast<double>(model_.options().ranks);
    double const capacity = capacity_.memory;
    double tables = 0;
    double lookups = 0;
    std::vector<double> sizes;
    for (std::size_t t = 0; Table const& table : tables_.all()) {
      ShardingChoice const whole =
          choice_of(table, TableSharding::table_wise, finest[t++]->planned.home);
      tables += sizes.emplace_back(whole.block.table_bytes);
      lookups += whole.block.lookup_bytes + ranks * whole.sender_bytes;
    }
    if (tables + lookups > ranks * capacity) {
      auto const largest = std::ranges::max_element(sizes);
      bool const tables_fit = tables <= ranks * capacity;
      return concat("the tables do not fit: with their optimizer state they need ",
                    megabytes(tables), ", and lookups ", megabytes(lookups), " more, but ",
                    model_.options().ranks, " rank(s) have ", megabytes(ranks * capacity),
                    " for them", describe_dense(model_.options()), ". The ",
                    tables_fit ? "two together" : "tables alone", " are short by ",
                    megabytes(tables + (tables_fit ? lookups : 0) - ranks * capacity),
                    ". The largest is ", quote(tables_.all()[largest - sizes.begin()].name),
                    ", of ", megabytes(*largest),
                    ". Use more ranks, a narrower dtype, a leaner optimizer or a smaller batch.");
    }
    auto const coarsest = std::ranges::max_element(finest, {}, &ShardingChoice::block_bytes);
    Table const& table = tables_.all()[coarsest - finest.begin()];
    return concat(
        "no plan fits, though the ranks have enough memory in all. The largest block is of ",
        quote(table.name),
        table.constraints.shardings.empty()
            ? ""
            : concat(", whose constraints allow only ", join(table.constraints.shardings)),
        ": it needs ", megabytes((*coarsest)->block_bytes()), " of a rank's ", megabytes(capacity),
        describe_dense(model_.options()), ". With all that it holds, the fullest rank is short by ",
        megabytes(shortfall(finest, {capacity, endless}, &TableRoom::memory)),
        ". Allow row_wise, lower min_partition, or use more ranks.");
  }

  /// Why other homes do not help, or how to get some.
  [[nodiscard]] std::string describe_homes() const {
    Selection const all = movable(endless);
    if (all.empty()) return {};
    ShardingSearch const unbounded = search(all, {capacity_.memory, endless});
    if (unbounded.fits_plainly()) {
      if (lacks_folder())
        return concat(" Or let tables live in files, behind a cache. ", folder_remedy);
      return concat(" With caches they would fit, but a rank has only ", megabytes(capacity_.home),
                    " of ", model_.outer_medium(), " for their homes.");
    }
    return concat(
        " Even with caches in front of ", model_.outer_medium(), ", a rank is short by ",
        megabytes(shortfall(unbounded.finest(), {capacity_.memory, endless}, &TableRoom::memory)),
        '.');
  }

  Tables const& tables_;
  CostModel model_;
  TableRoom capacity_;
  /// For each table, the ways in which it may be sharded in memory, and outside it.
  std::vector<std::vector<ShardingChoice>> inside_;
  std::vector<std::vector<ShardingChoice>> outside_;
};

SHARDLIB_BODY Index column_block_width(Index width, Index min_partition) {
  for (Index block = round_up(std::min(min_partition, width), Index{4}); block <= width / 2;
       block += 4) {
    if (width % block == 0) return block;
  }
  return width;
}

SHARDLIB_BODY EmbeddingPlan plan_on_hosts(Tables const& tables, PlannerOptions options,
                                          std::optional<MeshShape> const& hosts) {
  if (options.ranks_per_host) return plan_tables(tables, options);
  options.ranks_per_host = hosts ? hosts->axes.back().size : 1;
  EmbeddingPlan plan = plan_tables(tables, options);
  if (!hosts || hosts->ranks.empty()) return plan;
  // The planner has numbered the places of the grid, to which the launcher dealt other ranks.
  for (TablePlan& each : plan.tables) {
    for (int& place : each.ranks) place = hosts->rank_at(place);
    if (each.sharding == TableSharding::row_wise) each.ranks = hosts->ranks;
  }
  plan.loads = estimate_loads(tables, plan, options);
  return plan;
}

}  // namespace detail

SHARDLIB_BODY EmbeddingPlan plan_tables(Tables const& tables, PlannerOptions const& options) {
  return detail::Planner{tables, options}.plan();
}

}  // namespace shardlib
