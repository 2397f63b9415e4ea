#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/tensor/shard.hpp>

#include <span>

namespace shardlib::detail {

struct WriteLedgerEntry {
  MicroBatch batch;
  float* entry;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    entry[0] = batch.weight;
    entry[1] = batch.weight == 0 || batch.loss == nullptr ? 0 : *batch.loss;
  }
};

/// Adds a round's entries to the totals in rank order, which is the order of the micro-batches.
struct FoldLedger {
  float const* entries;
  int ranks;
  bool sums;
  bool is_first;
  float* factors;
  Totals* totals;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (is_first) *totals = {0, 0};
    Totals volatile& running = *totals;  // keeps fast-math from reordering the sums
    for (int rank = 0; rank < ranks; ++rank) {
      float const weight = entries[2 * rank];
      factors[rank] = sums && weight != 0 ? 1 : weight;
      running.weight = running.weight + weight;
      running.loss = running.loss + static_cast<double>(factors[rank]) * entries[2 * rank + 1];
    }
  }
};

/// The weights and losses of the micro-batches since the gradients were cleared. They stay in the
/// placement's memory, so the host never waits to learn another rank's.
template <class Place>
class Ledger {
 public:
  Ledger(Group<Place> const& world, bool sums)
      : world_{world},
        sums_{sums},
        entries_{local_buffer<float>(world, 2 * Index{world.size()})},
        factors_{local_buffer<float>(world, world.size())},
        totals_{local_buffer<Totals>(world, 1)} {}

  /// Collective. Enters one micro-batch of each rank. `side` carries the exchange.
  void add_round(MicroBatch const& batch, StreamRef<Place> stream, StreamRef<Place> side) {
    if (!is_finite(batch.weight) || batch.weight < 0) {
      throw UsageError("a micro-batch has the weight ", batch.weight,
                       ". Use a finite number, or 0 for no data.");
    }
    if (batch.loss != nullptr) Place::require_accessible(batch.loss, "a micro-batch's loss");
    std::span<float> const own{entries_.data() + 2 * world_.rank(), 2};
    stream.wait(folded_);  // the last round may still be reading this rank's entry
    shardlib::for_each(stream, 1, WriteLedgerEntry{batch, own.data()});
    order_after(side, stream, written_);  // the exchange sends that entry
    world_.all_gather(own, entries_, side, "the weights of micro-batches");
    shardlib::for_each(side, 1,
                       FoldLedger{entries_.data(), world_.size(), sums_, is_empty_, factors_.data(),
                                  totals_.data()});
    folded_.record(side);
    is_empty_ = false;
  }

  /// Makes the totals right even if there was no round.
  void settle(StreamRef<Place> stream) {
    if (is_empty_) Place::zero(totals_.data(), sizeof(Totals), stream);
  }

  void clear() { is_empty_ = true; }

  /// What each rank's gradient of this round is multiplied by.
  [[nodiscard]] float const* factors() const { return factors_.data(); }
  [[nodiscard]] Totals const* totals() const { return totals_.data(); }

 private:
  Group<Place> world_;
  bool sums_;
  bool is_empty_ = true;
  /// A weight and a loss for each rank.
  Buffer<float, Place> entries_;
  Buffer<float, Place> factors_;
  Buffer<Totals, Place> totals_;
  typename Place::Event written_;
  typename Place::Event folded_;
};

}  // namespace shardlib::detail
