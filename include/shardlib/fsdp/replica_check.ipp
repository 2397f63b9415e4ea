#pragma once

#include <shardlib/core/pack.hpp>
#include <shardlib/fsdp/replica_check.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace shardlib::detail {

/// How far apart rounding may leave two sums of the same numbers, relative to their size.
inline double rounding_allowance(DType dtype) { return dtype == DType::float32 ? 1e-3 : 2e-2; }

inline void require_same_totals(std::span<Totals const> places, DType dtype) {
  for (Totals const& other : places) {
    Totals const& first = places.front();
    bool const losses_differ =
        is_finite(other.loss + first.loss) &&
        std::abs(other.loss - first.loss) > rounding_allowance(dtype) * std::abs(first.loss);
    if (other.weight == first.weight && !losses_differ) continue;
    throw UsageError("ranks that share their micro-batches have given them weights that add up to ",
                     first.weight, " and ", other.weight, ", and losses that add up to ",
                     first.loss, " and ", other.loss,
                     ". Give each rank the weight and the loss of the whole micro-batch.");
  }
}

SHARDLIB_BODY ReplicaCheck::ReplicaCheck(AnyGroup world, AnyGroup model, MeshShape grid,
                                         ShardingPlan const& plan, SourceStatus& status)
    : world_{std::move(world)},
      model_{std::move(model)},
      grid_{std::move(grid)},
      dtype_{plan.units.front().param_dtype} {
  for (std::size_t unit = 0; unit < plan.units.size(); ++unit) {
    for (FlatLayout::Entry const& entry : plan.units[unit].trained.entries()) {
      Replica replica{unit, &plan.units[unit].trained, &entry, &status.tensors[&entry.info]};
      for (std::size_t axis = 0; axis < grid_.axes.size(); ++axis) {
        auto const layout = std::ranges::find(entry.layouts, grid_.axes[axis].name, axis_of);
        if (grid_.axes[axis].size > 1 &&
            (layout == entry.layouts.end() || std::holds_alternative<Replicated>(*layout)))
          replica.axes.push_back(axis);
      }
      if (!replica.axes.empty()) replicas_.push_back(std::move(replica));
    }
  }
  sketches_.resize(replicas_.size());
}

SHARDLIB_BODY void ReplicaCheck::begin_step() {
  std::ranges::fill(sketches_, Sketch{});
  for (Replica& replica : replicas_) {
    bool const waits = !replica.is_proven && !replica.status->is_frozen;
    replica.steps += waits ? 1 : 0;
    replica.is_due = waits && std::has_single_bit(replica.steps);
  }
}

SHARDLIB_BODY void ReplicaCheck::take_in(Sketch& sketch, void const* gradient, Range range) const {
  constexpr Index longest_run = Index{1} << 20;
  std::vector<std::byte> host;
  for (Index first = range.begin; first < range.end; first += longest_run) {
    Index const count = std::min(longest_run, range.end - first);
    host.resize(bytes_of(count, dtype_));
    world_.copy(host.data(), advance(gradient, first, dtype_), host.size());
    std::uint64_t signs = 0;
    for (Index i = 0; i < count; ++i) {
      if (i % 16 == 0) signs = RandomKey{}.bits(first + i);
      double const value = ScalarPack::load(FloatArray{host.data(), dtype_}, i).sum();
      sketch.squares += value * value;
      for (double& sum : sketch.sums)
        sum += (std::exchange(signs, signs >> 1) & 1U) != 0 ? value : -value;
    }
  }
}

SHARDLIB_BODY void ReplicaCheck::note(std::size_t unit, void const* gradients, int sources) {
  for (Replica const& replica : std::ranges::equal_range(replicas_, unit, {}, &Replica::unit)) {
    if (!replica.is_due) continue;
    world_.synchronize();
    for (int source = 0; source < sources; ++source) {
      for (FlatLayout::Array const& array : replica.entry->arrays) {
        take_in(sketches_.data()[&replica - replicas_.data()],
                advance(gradients, source * replica.layout->size(), dtype_), array.range);
      }
    }
  }
}

SHARDLIB_BODY void ReplicaCheck::compare(std::span<std::vector<Sketch> const> places) const {
  double largest = 0;
  for (Sketch const& sketch : places.front()) largest = std::max(largest, sketch.squares);
  for (int place = 0; place < grid_.size(); ++place) {
    for (std::size_t i = 0; i < replicas_.size(); ++i) {
      for (std::size_t const axis : replicas_[i].axes) {
        Sketch const& own = places[static_cast<std::size_t>(place)][i];
        Sketch const& first = places[static_cast<std::size_t>(grid_.line_of(place, axis))][i];
        double apart = 0;
        for (std::size_t k = 0; k < own.sums.size(); ++k)
          apart += std::pow(own.sums[k] - first.sums[k], 2) / static_cast<double>(own.sums.size());
        // A gradient that is zero but for rounding is measured against the others.
        double const size = std::max({own.squares, first.squares, 1e-4 * largest});
        if (!is_finite(own.squares + first.squares) ||
            std::sqrt(apart) <= rounding_allowance(dtype_) * std::sqrt(size))
          continue;
        std::string const name = quote(grid_.axes[axis].name);
        throw UsageError(
            quote(replicas_[i].entry->info.name), " is replicated along the axis ", name,
            ", but its gradient differs between the ranks of that axis. If each has an addend, as "
            "under sequence parallelism, place it with PartialGradient. Otherwise give those ranks "
            "the same data and random keys, and sum their activations' partial gradients.");
      }
    }
  }
}

SHARDLIB_BODY void ReplicaCheck::require_agreement(Totals const* totals) {
  constexpr std::string_view what = "the gradients of replicas";
  if (are_totals_proven_ && std::ranges::none_of(replicas_, &Replica::is_due)) return;
  Totals own{};
  world_.synchronize();
  world_.copy(&own, totals, sizeof(own));
  std::vector<Totals> const sums = model_.host().all_gather(what, own);
  auto const places = model_.host().all_gather_lists(what, sketches_);
  try {
    world_.host().together(what, [&] {
      require_same_totals(sums, dtype_);
      compare(places);
    });
  } catch (UsageError const&) {
    // A program that discards this step and goes on is refused in the next one too.
    for (Replica& replica : replicas_) replica.steps = 0;
    throw;
  }
  are_totals_proven_ = true;

  enum class Evidence : std::uint8_t { none, some, overflowed };
  std::vector<Evidence> seen;
  for (Sketch const& sketch : sketches_) {
    seen.push_back(!is_finite(sketch.squares) ? Evidence::overflowed
                   : sketch.squares > 0       ? Evidence::some
                                              : Evidence::none);
  }
  for (std::vector<Evidence> const& theirs : world_.host().all_gather_lists(what, seen)) {
    for (std::size_t i = 0; i < seen.size(); ++i) seen[i] = std::max(seen[i], theirs[i]);
  }
  for (std::size_t i = 0; i < seen.size(); ++i) replicas_[i].is_proven |= seen[i] == Evidence::some;
}

}  // namespace shardlib::detail
