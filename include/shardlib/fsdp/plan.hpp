#pragma once

#include <shardlib/fsdp/flat_layout.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/fsdp/wrap.hpp>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Which buffer of a pool each unit uses.
struct PoolPlan {
  std::vector<std::size_t> buffer_of;
  /// Elements of each buffer: those of the largest unit that uses it.
  std::vector<Index> sizes;

  [[nodiscard]] std::size_t total_size() const {
    return static_cast<std::size_t>(std::accumulate(sizes.begin(), sizes.end(), Index{0}));
  }
};

/// All that is decided about a sharded model before anything is allocated. Unit 0 is the root.
struct ShardingPlan {
  ShardingPlan(ModelInfo const& model, std::vector<UnitSpec> units, ShardingOptions const& options,
               int ranks)
      : shards{options.strategy == Strategy::no_shard ? 1 : ranks} {
    if (options.limit_all_gathers < 1) {
      throw UsageError("limit_all_gathers is ", options.limit_all_gathers, ". Use 1 or more.");
    }
    add_root(model, units);
    for (UnitSpec const& unit : units) layouts.emplace_back(model, unit, shards);
    auto const limit = static_cast<std::size_t>(options.limit_all_gathers);
    gradients = plan_pool(units, limit);
    gathers = plan_pool(units, options.strategy == Strategy::full_shard ? limit : units.size());
  }

  /// What ranks must agree on, a fact a line.
  [[nodiscard]] std::string describe(ShardingOptions const& options) const {
    std::string text =
        concat("strategy ", options.strategy, "\nseed ", options.seed, "\ninitial_values ",
               bool{options.initial_values}, "\nforward_prefetch ", options.forward_prefetch,
               "\nbackward_prefetch ", options.backward_prefetch, "\nlimit_all_gathers ",
               options.limit_all_gathers, "\ncopying_gather ", options.copying_gather, "\nsums ",
               options.sums, '\n');
    for (std::size_t unit = 0; unit < layouts.size(); ++unit) {
      text += concat("unit ", quote(layouts[unit].name()), " in buffer ", gradients.buffer_of[unit],
                     '\n');
      for (FlatLayout::Entry const& entry : layouts[unit].entries()) {
        text += concat("tensor ", quote(entry.info.name), ' ', entry.info.shape);
        for (std::string const& alias : entry.info.aliases) text += " tied to " + quote(alias);
        text += '\n';
      }
    }
    return text;
  }

  /// What the flat buffers mean. Checkpoints keep its hash, so its form can never change.
  [[nodiscard]] std::string describe_units() const {
    std::string text;
    for (FlatLayout const& layout : layouts) {
      for (FlatLayout::Entry const& entry : layout.entries()) {
        text += concat(layout.name(), ' ', entry.info.name, ' ', join(entry.info.shape, "x"), ' ',
                       entry.range.begin, '\n');
      }
    }
    return text;
  }

  /// How many ranks share one replica of the model.
  int shards;
  std::vector<FlatLayout> layouts;
  /// By tensor.
  std::vector<std::size_t> unit_of;
  PoolPlan gathers;
  PoolPlan gradients;

 private:
  void add_root(ModelInfo const& model, std::vector<UnitSpec>& units) {
    units.insert(units.begin(), {"root", {}, -1});
    unit_of.assign(model.tensors().size(), 0);
    std::set<std::string_view> names{units.front().name};
    for (std::size_t unit = 1; unit < units.size(); ++unit) {
      if (!names.insert(units[unit].name).second || units[unit].depth < 0) {
        throw UsageError("unit ", quote(units[unit].name),
                         " needs a depth of 0 or more, and a name of its own that is not 'root'.");
      }
      for (TensorId const id : units[unit].tensors) {
        std::string const& name = model[id].name;
        std::size_t const earlier = std::exchange(unit_of[id.index], unit);
        if (earlier == 0 || earlier == unit) continue;
        throw UsageError(quote(name), " is in both unit ", quote(units[earlier].name), " and unit ",
                         quote(units[unit].name), ". Leave a shared tensor to the root.");
      }
    }
    for (std::size_t index = 0; index < unit_of.size(); ++index) {
      if (unit_of[index] == 0) units.front().tensors.push_back({index});
    }
  }

  /// Units of one depth take turns in up to `limit` buffers. Nested units are live together, so
  /// each depth has buffers of its own.
  [[nodiscard]] PoolPlan plan_pool(std::vector<UnitSpec> const& units, std::size_t limit) const {
    PoolPlan pool;
    std::map<int, std::size_t> seen_at_depth;
    std::map<std::pair<int, std::size_t>, std::size_t> buffers;
    for (std::size_t unit = 0; unit < units.size(); ++unit) {
      std::pair const turn{units[unit].depth, seen_at_depth[units[unit].depth]++ % limit};
      std::size_t const buffer = buffers.emplace(turn, buffers.size()).first->second;
      pool.buffer_of.push_back(buffer);
      pool.sizes.resize(buffers.size());
      pool.sizes[buffer] = std::max(pool.sizes[buffer], layouts[unit].size());
    }
    return pool;
  }
};

}  // namespace shardlib::detail
