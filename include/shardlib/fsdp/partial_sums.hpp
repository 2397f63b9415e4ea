#pragma once

#include <shardlib/fsdp/plan.hpp>
#include <shardlib/fsdp/policies.hpp>

#include <algorithm>
#include <map>
#include <vector>

namespace shardlib::detail {

/// The elements of a flat buffer whose gradients one set of ranks adds up.
struct Addends {
  /// Runs of one length, which start a pitch apart.
  struct Rows {
    Index first;
    Index length;
    Index pitch;
    Index count;
  };

  std::vector<Rows> rows;
  Index size = 0;
};

/// A buffer's addends, by their `LocalTensor::Part::addends`.
inline std::map<std::vector<int>, Addends> addends_of(FlatLayout const& layout) {
  std::map<std::vector<int>, Addends> all;
  for (FlatLayout::Entry const& entry : layout.entries()) {
    // A model that is cut into grains has no addends.
    FlatLayout::Array const& array = entry.arrays.front();
    if (!entry.is_held()) continue;
    Index const outer = array.outer_rows();
    Index first = entry.range.begin;
    for (LocalTensor::Part const& part : array.local.parts) {
      Index const length = outer == 0 ? 0 : part.box.numel() / outer;
      Index const begin = std::exchange(first, first + length);
      if (std::ranges::all_of(part.addends, [](int count) { return count == 1; })) continue;
      // An empty part is listed too, since all ranks must make the same groups.
      Addends& addends = all[part.addends];
      addends.size += part.box.numel();
      if (length > 0) addends.rows.push_back({begin, length, entry.range.size() / outer, outer});
    }
  }
  return all;
}

/// The most addends that one sum has on this rank. No rank has more than model place 0.
inline Index most_addends(ShardingPlan const& plan) {
  Index most = 0;
  for (UnitLayout const& unit : plan.units) {
    for (auto const& [sharers, addends] : addends_of(unit.trained))
      most = std::max(most, addends.size);
  }
  return most;
}

/// What `PartialSums` allocates.
inline std::size_t partial_sums_bytes(ShardingPlan const& plan, Numerics const& numerics) {
  Index const most = most_addends(plan);
  return most == 0 ? 0
                   : bytes_of(most, numerics.param) + bytes_of(most, DType::float32) +
                         numerics.scratch_bytes(most);
}

/// Adds up the gradients of which each model place has found an addend. See Note [Meshes].
template <class Place>
class PartialSums {
 public:
  /// Collective. `model` has the ranks of one data place and stage, in the order of their model
  /// places.
  PartialSums(Group<Place> const& model, ShardingPlan const& plan, Policies<Place> const& policies)
      : policies_{policies}, side_{model.side_stream()} {
    Index const most = most_addends(plan);
    model.host().together("the sums of partial gradients", [&] {
      packed_ = local_buffer<std::byte>(model, static_cast<Index>(bytes_of(most, policies.param)));
      sum_ = local_buffer<float>(model, most);
    });
    std::map<std::vector<int>, Group<Place>> made;
    for (UnitLayout const& unit : plan.units) {
      std::vector<Sum>& sums = units_.emplace_back();
      for (auto& [sharers, addends] : addends_of(unit.trained)) {
        if (!made.contains(sharers)) made.emplace(sharers, group_of(model, unit.trained, sharers));
        Group<Place> const& group = made.at(sharers);
        group.reserve_scratch(policies.scratch_bytes(addends.size), side_);
        if (addends.size > 0) sums.push_back({group, std::move(addends), unit.name()});
      }
    }
  }

  /// Collective, on the side stream. `gradients` is a unit's whole buffer, in the parameter dtype.
  void add_up(std::size_t unit, void* gradients) {
    for (Sum const& sum : units_[unit]) {
      copy(sum.addends, gradients, /*packs=*/true);
      policies_.of_params.all_reduce(sum.group, packed_.data(),
                                     {sum_.data(), static_cast<std::size_t>(sum.addends.size)},
                                     {.label = sum.label}, side_);
      Loops<Place>::for_each_pack(side_, sum.addends.size,
                                  Convert{{sum_.data()}, {packed_.data(), policies_.param}});
      copy(sum.addends, gradients, /*packs=*/false);
    }
  }

 private:
  struct Sum {
    Group<Place> group;
    Addends addends;
    std::string_view label;
  };

  /// Collective. This rank with its neighbours, of which each axis has as many as `sharers` says.
  static Group<Place> group_of(Group<Place> const& model, FlatLayout const& layout,
                               std::vector<int> const& sharers) {
    MeshShape const& grid = layout.grid();
    int color = 0;
    int size = 1;
    for (std::size_t axis = 0; axis < sharers.size(); ++axis) {
      color = color * grid.axes[axis].size + grid.coordinate(layout.place(), axis) / sharers[axis];
      size *= sharers[axis];
    }
    return size == model.size() ? model : model.split(color).value_or(model);
  }

  void copy(Addends const& addends, void* gradients, bool packs) const {
    DType const dtype = policies_.param;
    std::byte* packed = packed_.data();
    for (Addends::Rows const& rows : addends.rows) {
      void* const spread = advance(gradients, rows.first, dtype);
      std::size_t const pitch = bytes_of(rows.pitch, dtype);
      std::size_t const length = bytes_of(rows.length, dtype);
      auto const count = static_cast<std::size_t>(rows.count);
      Place::copy_rows(packs ? RowCopy{packed, length, spread, pitch, length, count}
                             : RowCopy{spread, pitch, packed, length, length, count},
                       side_);
      packed += length * count;
    }
  }

  Policies<Place> policies_;
  StreamRef<Place> side_;
  std::vector<std::vector<Sum>> units_;
  Buffer<std::byte, Place> packed_;
  Buffer<float, Place> sum_;
};

}  // namespace shardlib::detail
