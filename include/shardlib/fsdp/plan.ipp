#pragma once

#include <shardlib/fsdp/plan.hpp>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY Index PoolPlan::total_size() const {
  return std::accumulate(sizes.begin(), sizes.end(), Index{0});
}

SHARDLIB_BODY SHARDLIB_NOINLINE ShardingPlan::ShardingPlan(ModelInfo const& model,
                                                           std::vector<UnitSpec> units,
                                                           ShardingOptions const& options,
                                                           int slices, bool is_offloaded)
    : shards{slices},
      buffers{model, with_role(model, "buffers", TensorRole::buffer), 1},
      averaged_buffers{model, with_role(model, "averaged_buffers", TensorRole::averaged_buffer),
                       1} {
  if (options.limit_all_gathers < 1) {
    throw UsageError("limit_all_gathers is ", options.limit_all_gathers, ". Use 1 or more.");
  }
  if (!is_training_dtype(options.buffer_dtype)) {
    throw UsageError("buffer_dtype is ", options.buffer_dtype,
                     ". Use float32, bfloat16 or float16.");
  }
  add_root(model, units);
  for (UnitSpec const& unit : units) {
    layouts.emplace_back(model, only(model, unit, TensorRole::trained, ""), shards);
    frozen.emplace_back(model, only(model, unit, TensorRole::frozen, ".frozen"), shards);
  }
  nest(units);
  auto const limit = static_cast<std::size_t>(options.limit_all_gathers);
  bool const stays_gathered = options.strategy == Strategy::shard_grad_op ||
                              (options.strategy == Strategy::no_shard && !is_offloaded);
  gradients = plan_pool(units, limit, false);
  gathers = plan_pool(units, stays_gathered ? units.size() : limit, true);
}

SHARDLIB_BODY Index ShardingPlan::largest_slice() const {
  return std::ranges::max(gradients.sizes) / shards;
}

SHARDLIB_BODY std::vector<std::size_t> ShardingPlan::order_of(Pass pass) const {
  std::vector<std::size_t> order;
  for (std::vector<std::size_t> waiting{0}; !waiting.empty();) {
    std::size_t const unit = waiting.back();
    waiting.pop_back();
    if (unit != 0) order.push_back(unit);
    auto const& inner = children[unit];
    pass == Pass::forward ? waiting.insert(waiting.end(), inner.rbegin(), inner.rend())
                          : waiting.insert(waiting.end(), inner.begin(), inner.end());
  }
  return order;
}

SHARDLIB_BODY SHARDLIB_NOINLINE std::string ShardingPlan::describe(
    ShardingOptions const& options) const {
  std::string text = concat(
      "seed ", options.seed, "\ninitial_values ", bool{options.initial_values}, "\nbuffer_dtype ",
      options.buffer_dtype, "\nforward_prefetch ", options.forward_prefetch, "\nbackward_prefetch ",
      options.backward_prefetch, "\nlimit_all_gathers ", options.limit_all_gathers,
      "\ncopying_gather ", options.copying_gather, "\nsums ", options.gives_sums, "\nmaster_dtype ",
      options.master_dtype, "\ngradient_dtype ", options.gradient_dtype, "\ngather_codec ",
      options.gather_codec, "\ngradient_codec ", options.gradient_codec, "\nranks_per_host ",
      options.ranks_per_host, "\nhost_copy ", options.host_copy, '\n');
  auto const list = [&](FlatLayout const& layout, TensorRole role) {
    for (FlatLayout::Entry const& entry : layout.entries()) {
      text += concat(role == TensorRole::trained ? "tensor" : to_string(role), ' ',
                     quote(entry.info.name), ' ', entry.info.shape);
      for (std::string const& alias : entry.info.aliases) text += " tied to " + quote(alias);
      text += '\n';
    }
  };
  for (std::size_t unit = 0; unit < layouts.size(); ++unit) {
    text += concat("unit ", quote(layouts[unit].name()), " in buffer ", gradients.buffer_of[unit],
                   '\n');
    list(frozen[unit], TensorRole::frozen);
    list(layouts[unit], TensorRole::trained);
  }
  list(averaged_buffers, TensorRole::averaged_buffer);
  list(buffers, TensorRole::buffer);
  return text;
}

SHARDLIB_BODY std::string ShardingPlan::describe_units() const {
  std::string text;
  for (auto const* const kind : {&layouts, &frozen}) {
    for (FlatLayout const& layout : *kind) {
      for (FlatLayout::Entry const& entry : layout.entries()) {
        text += concat(layout.name(), ' ', entry.info.name, ' ', join(entry.info.shape, "x"), ' ',
                       entry.range.begin, '\n');
      }
    }
  }
  return text;
}

SHARDLIB_BODY UnitSpec ShardingPlan::only(ModelInfo const& model, UnitSpec unit, TensorRole role,
                                          char const* suffix) {
  std::erase_if(unit.tensors, [&](TensorId id) { return model.role_of(id) != role; });
  unit.name += suffix;
  return unit;
}

SHARDLIB_BODY UnitSpec ShardingPlan::with_role(ModelInfo const& model, char const* name,
                                               TensorRole role) {
  UnitSpec all{name, {}};
  for (std::size_t index = 0; index < model.tensors().size(); ++index)
    all.tensors.push_back({index});
  return only(model, std::move(all), role, "");
}

SHARDLIB_BODY void ShardingPlan::add_root(ModelInfo const& model, std::vector<UnitSpec>& units) {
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

SHARDLIB_BODY void ShardingPlan::nest(std::vector<UnitSpec> const& units) {
  children.resize(units.size());
  std::vector<std::size_t> open{0};
  for (std::size_t unit = 1; unit < units.size(); ++unit) {
    while (units[open.back()].depth >= units[unit].depth) open.pop_back();
    children[open.back()].push_back(unit);
    open.push_back(unit);
  }
}

SHARDLIB_BODY PoolPlan ShardingPlan::plan_pool(std::vector<UnitSpec> const& units,
                                               std::size_t limit, bool with_frozen) const {
  PoolPlan pool;
  std::map<int, std::size_t> seen_at_depth;
  std::map<std::pair<int, std::size_t>, std::size_t> numbers;
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    std::pair const turn{units[unit].depth, seen_at_depth[units[unit].depth]++ % limit};
    std::size_t const buffer = numbers.emplace(turn, numbers.size()).first->second;
    pool.buffer_of.push_back(buffer);
    pool.sizes.resize(numbers.size());
    pool.sizes[buffer] =
        std::max(pool.sizes[buffer], with_frozen ? gathered_size(unit) : layouts[unit].size());
  }
  return pool;
}

}  // namespace shardlib::detail
