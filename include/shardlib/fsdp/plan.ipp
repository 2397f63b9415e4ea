#pragma once

#include <shardlib/fsdp/plan.hpp>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace shardlib::detail {

/// Puts the root first, with the tensors that no other unit has. Returns each tensor's unit.
inline std::vector<std::size_t> add_root(ModelInfo const& model, std::vector<UnitSpec>& specs) {
  specs.insert(specs.begin(), {"root", {}, -1});
  std::vector<std::size_t> unit_of(model.tensors().size());
  std::set<std::string_view> names{specs.front().name};
  for (std::size_t unit = 1; unit < specs.size(); ++unit) {
    if (!names.insert(specs[unit].name).second || specs[unit].depth < 0) {
      throw UsageError("unit ", quote(specs[unit].name),
                       " needs a depth of 0 or more, and a name of its own that is not 'root'.");
    }
    for (TensorId const id : specs[unit].tensors) {
      std::string const& name = model[id].name;
      std::size_t const earlier = std::exchange(unit_of[id.index], unit);
      if (earlier == 0 || earlier == unit) continue;
      throw UsageError(quote(name), " is in both unit ", quote(specs[earlier].name), " and unit ",
                       quote(specs[unit].name), ". Leave a shared tensor to the root.");
    }
  }
  for (std::size_t index = 0; index < unit_of.size(); ++index) {
    if (unit_of[index] == 0) specs.front().tensors.push_back({index});
  }
  return unit_of;
}

/// The units just inside each unit. A unit lies in the nearest one before it that is less deep.
inline std::vector<std::vector<std::size_t>> nest_units(std::vector<UnitSpec> const& specs) {
  std::vector<std::vector<std::size_t>> children(specs.size());
  std::vector<std::size_t> open{0};
  for (std::size_t unit = 1; unit < specs.size(); ++unit) {
    while (specs[open.back()].depth >= specs[unit].depth) open.pop_back();
    children[open.back()].push_back(unit);
    open.push_back(unit);
  }
  return children;
}

/// A rank's units of one depth take turns in up to `limit` buffers. Nested units are live together,
/// so each depth has buffers of its own.
inline PoolPlan plan_pool(std::vector<UnitSpec> const& specs, ShardingPlan const& plan,
                          std::size_t limit, bool with_frozen) {
  PoolPlan pool{std::vector<std::size_t>(specs.size()), {}};
  std::map<int, std::vector<std::size_t>> by_depth;
  for (std::size_t unit = 0; unit < specs.size(); ++unit) {
    if (!plan.is_own[unit]) continue;
    std::vector<std::size_t>& earlier = by_depth[specs[unit].depth];
    std::size_t const buffer =
        earlier.size() < limit ? pool.sizes.size() : earlier[earlier.size() - limit];
    earlier.push_back(pool.buffer_of[unit] = buffer);
    if (buffer == pool.sizes.size()) pool.sizes.resize(buffer + 1);
    UnitLayout const& layout = plan.units[unit];
    pool.sizes[buffer] =
        std::max(pool.sizes[buffer], with_frozen ? layout.gathered_size() : layout.trained.size());
  }
  return pool;
}

inline OwnStages own_stages(ModelInfo const& model, Cutting const& cutting) {
  if (!cutting.grid.has(model.stage_axis())) return {model.stages()};
  return {model.stages(), cutting.grid.axes.front().size,
          cutting.grid.coordinate(cutting.place, 0)};
}

/// The stages of a unit's tensors, buffers apart. There are none if some tensor is at every stage.
inline std::vector<int> stages_in(ModelInfo const& model, UnitSpec const& unit) {
  std::set<int> all;
  for (TensorId const id : unit.tensors) {
    if (model.is_buffer(id)) continue;
    std::vector<int> const stages = stages_of(model.layouts_of(id));
    if (stages.empty()) return {};
    all.insert(stages.begin(), stages.end());
  }
  return {all.begin(), all.end()};
}

/// Buffers are whole on every rank of their stages.
inline Cutting cutting_of_buffers(Cutting cutting, OwnStages const& stages) {
  for (MeshAxis& axis : cutting.grid.axes) axis.size = 1;
  if (stages.places > 1) cutting.grid.axes.front().size = stages.places;
  cutting.place = stages.place;
  cutting.slices = 1;
  return cutting;
}

SHARDLIB_BODY SHARDLIB_NOINLINE ShardingPlan::ShardingPlan(ModelInfo const& model,
                                                           std::vector<UnitSpec> specs,
                                                           ShardingOptions const& options,
                                                           Cutting const& cutting,
                                                           DType param_dtype, bool is_offloaded)
    : shard_ranks{cutting.slices},
      grains{model.grains()},
      stages{own_stages(model, cutting)},
      buffers{layout_of_kind(model, whole_model(model, "buffers"),
                             cutting_of_buffers(cutting, stages), TensorRole::buffer)},
      averaged_buffers{layout_of_kind(model, whole_model(model, "averaged_buffers"),
                                      cutting_of_buffers(cutting, stages),
                                      TensorRole::averaged_buffer)} {
  if (options.limit_all_gathers < 1) {
    throw UsageError("limit_all_gathers is ", options.limit_all_gathers, ". Use 1 or more.");
  }
  if (!is_training_dtype(options.buffer_dtype)) {
    throw UsageError("buffer_dtype is ", options.buffer_dtype,
                     ". Use float32, bfloat16 or float16.");
  }
  unit_of = add_root(model, specs);
  TensorNames const names = names_of(model);
  for (UnitSpec const& spec : specs) units.emplace_back(model, spec, cutting, param_dtype, names);
  children = nest_units(specs);
  for (UnitSpec const& spec : specs) stages_of_unit.push_back(stages_in(model, spec));
  is_own.assign(specs.size(), true);
  for (std::size_t unit = specs.size() - 1; unit > 0; --unit) {
    is_own[unit] =
        stages_of_unit[unit].empty() ||
        std::ranges::any_of(stages_of_unit[unit], [&](int stage) { return stages.has(stage); }) ||
        std::ranges::any_of(children[unit], [&](std::size_t inner) { return bool{is_own[inner]}; });
  }
  auto const limit = static_cast<std::size_t>(options.limit_all_gathers);
  bool const stays_gathered = options.strategy == Strategy::shard_grad_op ||
                              (options.strategy == Strategy::no_shard && !is_offloaded);
  gradients = plan_pool(specs, *this, limit, false);
  gathers = plan_pool(specs, *this, stays_gathered ? specs.size() : limit, true);
}

SHARDLIB_BODY std::vector<std::size_t> ShardingPlan::order_of(Pass pass) const {
  std::vector<std::size_t> order;
  for (std::vector<std::size_t> waiting{0}; !waiting.empty();) {
    std::size_t const unit = waiting.back();
    waiting.pop_back();
    if (unit != 0 && is_own[unit]) order.push_back(unit);
    auto const& inner = children[unit];
    if (pass == Pass::forward) {
      waiting.insert(waiting.end(), inner.rbegin(), inner.rend());
    } else {
      waiting.insert(waiting.end(), inner.begin(), inner.end());
    }
  }
  return order;
}

SHARDLIB_BODY SHARDLIB_NOINLINE std::string ShardingPlan::describe() const {
  std::string text = concat(shard_ranks, " ranks share a replica\n", grains, " grains\n");
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    text += concat("unit ", quote(units[unit].name()), " around ", children[unit].size(), '\n',
                   units[unit].describe());
  }
  return text + describe_tensors(averaged_buffers, TensorRole::averaged_buffer) +
         describe_tensors(buffers, TensorRole::buffer);
}

SHARDLIB_BODY std::string ShardingPlan::describe_units() const {
  std::string text;
  for (auto const kind : {&UnitLayout::trained, &UnitLayout::frozen, &UnitLayout::typed}) {
    for (UnitLayout const& unit : units) {
      for (FlatLayout::Entry const& entry : (unit.*kind).entries()) {
        text += concat((unit.*kind).name(), ' ', entry.info.name, ' ', join(entry.info.shape, "x"));
        // Where a tensor lies differs by stage, and follows from the rest.
        if (stages.places == 1) text += concat(' ', entry.range.begin);
        if (auto const dtype = entry.own_dtype) text += concat(' ', *dtype);
        text += describe_layouts(entry.layouts) + '\n';
      }
    }
  }
  for (MeshAxis const& axis : units.front().trained.grid().axes) {
    if (axis.size > 1) text += concat("axis ", quote(axis.name), " of ", axis.size, '\n');
  }
  return grains == 0 ? text : text + concat(grains, " grains\n");
}

}  // namespace shardlib::detail
