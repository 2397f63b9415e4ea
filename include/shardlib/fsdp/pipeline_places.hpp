#pragma once

#include <shardlib/fsdp/plan.hpp>
#include <shardlib/fsdp/replica_gradients.hpp>
#include <shardlib/kernels/scale.hpp>

#include <algorithm>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Which of the places that hold a tensor this one is, in the order of its stages. It is -1 unless
/// this place and another both hold it.
inline int turn_at(FlatLayout::Entry const& entry, OwnStages const& stages) {
  std::vector<int> const holders = places_holding(entry.layouts, stages.places);
  if (holders.size() == 1 || !entry.is_held()) return -1;
  return static_cast<int>(std::ranges::find(holders, stages.place) - holders.begin());
}

/// The most that a rank's slice has of the tied tensors whose gradients its place adds up.
inline Index tied_elements(FlatLayout const& layout, OwnStages const& stages) {
  Index count = 0;
  for (FlatLayout::Entry const& entry : layout.entries()) {
    if (turn_at(entry, stages) == 0) count += round_up(entry.range.size(), block_size);
  }
  return std::min(count, layout.slice_size());
}

/// Joins the places of a pipeline before a step, on the side stream. See Note [Meshes].
template <class Place>
class PipelinePlaces {
 public:
  /// Collective. `line` is this rank's along the pipeline, and `units` are the slices of each
  /// unit's trained tensors.
  PipelinePlaces(Group<Place> const& world, Group<Place> const& line, OwnStages const& stages,
                 std::span<FlatSlices const* const> units)
      : line_{line},
        side_{world.side_stream()},
        stages_{stages},
        weights_(static_cast<std::size_t>(stages.count)),
        mover_{world, default_staging_bytes} {
    world.host().together(what, [&] {
      for (FlatSlices const* const unit : units) list_tied(world, *unit);
    });
    for (int turn = 1; turn < most_holders_; ++turn) {
      Hop& hop = hops_.emplace_back(Hop{exchange_layouts(world.host(), held(turn, true)),
                                        exchange_layouts(world.host(), held(turn, false))});
      world.host().together(what, [&] {
        hop.plan = {hop.from, hop.to, world.rank(), world.size()};
        mover_.reserve(hop.plan, world.stream().native());
      });
    }
  }

  void begin_pass(int stage, MicroBatch const& batch, bool is_first) {
    if (is_first) std::ranges::fill(weights_, 0);
    // A schedule may give the stages their micro-batches in different orders.
    if (batch.weight != 0)
      weights_[static_cast<std::size_t>(stage)] += mix(1, bit_cast<std::uint32_t>(batch.weight));
    if (!std::exchange(has_added_, false) || is_first) return;
    // The step goes on after an access, which gave every copy the sum so far. Only the first keeps
    // it.
    for (Tied const& tied : tied_) {
      if (tied.turn < 1) continue;
      Loops<Place>::for_each_pack(
          side_, tied.floats(),
          AddWeighted{static_cast<float*>(tied.gradient.data), false, {}, 0, 1});
    }
  }

  /// Collective. It follows the step's last reduction.
  void complete(Totals* totals) {
    std::uint64_t const own = weights_[static_cast<std::size_t>(stages_.place)];
    for (int stage = stages_.place; stage < stages_.count; stage += stages_.places) {
      if (weights_[static_cast<std::size_t>(stage)] == own) continue;
      throw UsageError("stages ", stages_.place, " and ", stage,
                       " have had micro-batches of different weights. Give each stage a backward "
                       "pass of every micro-batch, with the weight of all of it.");
    }
    if (stages_.places == 1) return;
    line_.imply("the stages' weights of micro-batches", static_cast<Index>(own >> 1));
    line_.broadcast(std::span{&totals->loss, 1}, (stages_.count - 1) % stages_.places, side_);
    for (int turn = 1; Hop const& hop : hops_) {
      TraceSpan const span = line_.trace(Activity::communication, "transfer", what, side_);
      mover_.run(hop.plan, hop.from, hop.to, side_.native());
      for (Tied const& tied : tied_) {
        if (tied.turn == 0 && turn < tied.holders) add_arrived(tied);
      }
      ++turn;
    }
    has_added_ = true;
  }

 private:
  static constexpr std::string_view what = "the gradients of tied tensors";

  /// A tensor that several places hold, and the run of it in this rank's gradient slice.
  struct Tied {
    FlatSlices const* unit;
    FlatLayout::Entry const* entry;
    int holders;
    int turn;
    FloatArray gradient;
    /// It is whole blocks, padding included.
    Index count;
    /// At the first place, where another's gradient arrives.
    Buffer<float, Place> arrived{};

    [[nodiscard]] Index floats() const {
      return static_cast<Index>(bytes_of(count, gradient.dtype) / sizeof(float));
    }
  };

  /// Brings the gradients of the places that have one turn to the first places.
  struct Hop {
    std::vector<LaidOutTensor> from;
    std::vector<LaidOutTensor> to;
    TransferPlan plan{};
  };

  void list_tied(Group<Place> const& world, FlatSlices const& unit) {
    for (FlatLayout::Entry const& entry : unit.layout().entries()) {
      auto const holders = static_cast<int>(places_holding(entry.layouts, stages_.places).size());
      if (holders == 1) continue;
      most_holders_ = std::max(most_holders_, holders);
      std::span<Shard const> const shards = unit.shards_of(entry);
      Index const first = unit.offset_of(shards.front());
      Index const count =
          shards.front().part.empty()
              ? 0
              : round_up(unit.offset_of(shards.back()) + shards.back().part.size() - first,
                         block_size);
      DType const dtype = unit.parameters().front().gradient_dtype;
      Tied& tied = tied_.emplace_back(Tied{&unit,
                                           &entry,
                                           holders,
                                           turn_at(entry, stages_),
                                           {advance(unit.gradient_slice(), first, dtype), dtype},
                                           count});
      if (tied.turn != 0) continue;
      tied.arrived = local_buffer<float>(world, count);
      Place::zero(tied.arrived.data(), tied.arrived.bytes(), world.stream());
    }
  }

  /// The two ends of a hop.
  [[nodiscard]] std::vector<HeldTensor> held(int turn, bool is_source) const {
    std::vector<HeldTensor> tensors;
    for (Tied const& tied : tied_) {
      if (turn >= tied.holders) continue;
      auto const takes = [&](LocalTensor::Part const& part, Shard& gradient) {
        if (tied.turn != (is_source ? turn : 0) || !part.primary_in_stage) return false;
        gradient.primary = tied.unit->flat_shard().primary;
        if (is_source) return true;
        auto const bytes =
            static_cast<std::byte*>(gradient.data) - static_cast<std::byte*>(tied.gradient.data);
        gradient.data = tied.arrived.data() + bytes / static_cast<Index>(size_of(gradient.dtype));
        gradient.dtype = DType::float32;
        gradient.memory = Place::memory;
        return true;
      };
      tensors.push_back({tied.entry->info.name, tied.entry->info.shape,
                         is_source ? tied.gradient.dtype : DType::float32,
                         pieces_of(gradient_shards(*tied.unit, *tied.entry, takes))});
    }
    return tensors;
  }

  void add_arrived(Tied const& tied) const {
    float* const arrived = tied.arrived.data();
    if (tied.gradient.dtype == DType::float32) {
      return Loops<Place>::for_each_pack(
          side_, tied.count,
          AddWeighted{static_cast<float*>(tied.gradient.data), true, {arrived}, 1, 1});
    }
    Loops<Place>::for_each_pack(side_, tied.count, AddWeighted{arrived, true, tied.gradient, 1, 1});
    Loops<Place>::for_each_pack(side_, tied.count, Convert{{arrived}, tied.gradient});
  }

  Group<Place> line_;
  StreamRef<Place> side_;
  OwnStages stages_;
  /// For each stage, a hash of the weights of this step's micro-batches.
  std::vector<std::uint64_t> weights_;
  std::vector<Tied> tied_;
  int most_holders_ = 1;
  Mover mover_;
  std::vector<Hop> hops_;
  bool has_added_ = false;
};

}  // namespace shardlib::detail
