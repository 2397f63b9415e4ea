#pragma once

#include <shardlib/fsdp/flat_param.hpp>
#include <shardlib/fsdp/plan.hpp>
#include <shardlib/fsdp/replica_gradients.hpp>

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
      : world_{world},
        line_{line},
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
    has_added_ &= !is_first;
  }

  /// The step may go on after an access, which gave every copy of a tied tensor the sum so far.
  /// Only the first keeps it.
  void reopen() {
    if (!std::exchange(has_added_, false)) return;
    for (Tied const& tied : tied_) {
      if (tied.turn > 0) zero_blocks<Place>(tied.gradient, tied.count, side_);
    }
  }

  /// Collective. Requires that every stage has had the same micro-batches, before any waits for
  /// another. That is a fault of the program, so the host looks only until one step has passed.
  void compare_stages(bool has_begun) {
    std::uint64_t const own = has_begun ? 1 + weights_[static_cast<std::size_t>(stages_.place)] : 0;
    auto const require_as = [&](int stage, std::uint64_t theirs) {
      if (theirs == own) return;
      throw UsageError("stages ", stages_.place, " and ", stage,
                       " have had other micro-batches, or different weights for them. Give each "
                       "stage a backward pass of every micro-batch, with the weight of all of it, "
                       "even if it has nothing to train.");
    };
    auto const compare_own = [&] {
      for (int stage = stages_.place; has_begun && stage < stages_.count; stage += stages_.places)
        require_as(stage, 1 + weights_[static_cast<std::size_t>(stage)]);
    };
    if (is_proven_) {
      compare_own();
      line_.imply("the stages' weights of micro-batches", static_cast<Index>(own >> 1));
      if (line_.shares_memory()) line_.barrier(side_);
      return;
    }
    constexpr std::string_view step = "the micro-batches of the stages";
    std::vector<std::uint64_t> const all = line_.host().all_gather(step, own);
    world_.host().together(step, [&] {
      compare_own();
      for (int stage = 0; std::uint64_t const theirs : all) require_as(stage++, theirs);
    });
    is_proven_ = has_begun;
  }

  /// Collective. It follows the step's last reduction.
  void complete(Totals* totals) {
    if (stages_.places == 1) return;
    reopen();
    line_.broadcast(std::span{reinterpret_cast<double*>(totals), sizeof(Totals) / sizeof(double)},
                    (stages_.count - 1) % stages_.places, side_);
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
      Range const run = unit.layout().blocks_in_slice(entry, unit.slice_number());
      DType const dtype = unit.parameters().front().gradient_dtype;
      FloatArray const gradient{advance(unit.gradient_slice(), run.begin, dtype), dtype};
      Tied& tied = tied_.emplace_back(
          Tied{&unit, &entry, holders, turn_at(entry, stages_), gradient, run.size()});
      if (tied.turn != 0) continue;
      tied.arrived = local_buffer<float>(world, tied.count);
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

  Group<Place> world_;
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
  bool is_proven_ = false;
};

}  // namespace shardlib::detail
