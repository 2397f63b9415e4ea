#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/core/lanes.hpp>
#include <shardlib/tensor/shard.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// What tables tell the other ranks with a micro-batch, which spares them a second exchange.
struct LedgerRemark {
  float model_weight;  ///< The weight that a model beside them was last told, or 0.
  float has_written;   ///< 1 if a caller has written weights that still have gradients.
};

/// The sums over one rank's micro-batches since ranks last exchanged their entries. The members
/// that `Totals` has too mean the same.
struct LedgerEntry {
  double weight;
  double factor;  ///< What the gradients and the loss are multiplied by.
  double loss;
  double squares;
  float batches;
  float assumed;
  LedgerRemark remark;
};

SHARDLIB_INLINE bool is_weight(double weight) { return is_finite(weight) && weight >= 0; }

inline UsageError bad_weight_error(float weight, int rank) {
  return UsageError("a micro-batch has the weight ", weight, " on rank ", rank,
                    ". Use a finite number, or 0 for no data.");
}

/// One step of a strict left fold, which fast-math cannot regroup.
SHARDLIB_INLINE void add_in_order(double& sum, double term) {
  sum += term;
#ifndef __CUDA_ARCH__
  SHARDLIB_PIN(sum);
#endif
}

/// Puts a micro-batch into this rank's entry. It is a kernel, because the loss may be on a GPU.
struct WriteLedgerEntry {
  MicroBatch batch;
  float factor;
  bool adds;
  bool is_assumed;
  LedgerRemark remark;
  LedgerEntry* entry;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    double const loss = factor == 0 || batch.loss == nullptr ? 0 : double{factor} * *batch.loss;
    LedgerEntry const before = adds ? *entry : LedgerEntry{};
    *entry = {before.weight + batch.weight,
              before.factor + factor,
              before.loss + loss,
              before.squares + double{batch.weight} * batch.weight,
              before.batches + (batch.weight != 0 ? 1.0F : 0.0F),
              before.assumed + (is_assumed ? 1.0F : 0.0F),
              remark};
  }
};

/// Adds a round's entries to the totals in rank order, which is the order of the micro-batches, and
/// finds the weights of the round's reductions. It has a thread for each rank, and one more for the
/// totals. A tree would make their bits depend on the number of ranks, so that thread folds them in
/// registers, with no store between its loads.
struct FoldLedger {
  LedgerEntry const* entries;
  /// World ranks in (replica, shard) order; `row` is this rank's replica.
  int const* seated;
  int shards;
  int replicas;
  int row;
  bool is_first;
  Totals* totals;
  float* shard_weights;
  float* replica_weights;
  float* had_data;

  SHARDLIB_HOST_DEVICE void operator()(Index thread) const {
    auto const own = static_cast<int>(thread);
    if (own == shards * replicas) return add_to_totals();
    had_data[own] = entries[own].weight != 0 ? 1 : is_first ? 0 : had_data[own];
    if (own < replicas) replica_weights[own] = weight_of(own);
    if (own >= shards) return;
    // Between two reductions travels a row's mean, which cannot overflow a narrow dtype.
    float const divisor = replicas > 1 ? weight_of(row) : 0;
    shard_weights[own] = static_cast<float>(factor(row, own) / (divisor != 0 ? divisor : 1));
  }

  SHARDLIB_HOST_DEVICE void add_to_totals() const {
    Totals sums = is_first ? Totals{0, 0} : *totals;
    for (int rank = 0; rank < shards * replicas; ++rank) {
      LedgerEntry const& entry = entries[rank];
      add_in_order(sums.weight, entry.weight);
      add_in_order(sums.loss, entry.loss);
      sums.batches += entry.batches;
      sums.squares += entry.squares;
      sums.assumed += entry.assumed;
    }
    *totals = sums;
  }

  [[nodiscard]] SHARDLIB_HOST_DEVICE float weight_of(int replica) const {
    double sum = 0;
    for (int column = 0; column < shards; ++column) sum += factor(replica, column);
    return static_cast<float>(sum);
  }

  [[nodiscard]] SHARDLIB_HOST_DEVICE double factor(int of_row, int column) const {
    return entries[seated[of_row * shards + column]].factor;
  }
};

/// Weighs the micro-batches of a source, dense or sparse, since its gradients were cleared. The
/// sums stay in the placement's memory, so the host need never wait to learn another rank's.
template <class Place>
class Ledger {
 public:
  /// `seating` has the axes (replica, shard), and `sums` says that the engine gives sums and not
  /// means. The ledger is ready once the group's stream has been waited for.
  Ledger(Group<Place> const& world, MeshShape const& seating, bool sums)
      : world_{world},
        shards_{seating.axes[1].size},
        row_{seating.coordinate(world.rank(), 0)},
        sums_{sums},
        entries_{local_buffer<LedgerEntry>(world, world.size())},
        seated_{local_buffer<int>(world, world.size())},
        shard_weights_{local_buffer<float>(world, seating.axes[1].size)},
        replica_weights_{local_buffer<float>(world, seating.axes[0].size)},
        had_data_{local_buffer<float>(world, world.size())},
        totals_{local_buffer<Totals>(world, 1)} {
    std::vector<int> seated(static_cast<std::size_t>(world.size()));
    for (int place = 0; int& rank : seated) rank = seating.rank_at(place++);
    Place::copy(seated_.data(), seated.data(), seated_.bytes(), world.stream());
  }

  /// What a micro-batch's gradient is multiplied by.
  [[nodiscard]] float factor_of(MicroBatch const& batch) const {
    return sums_ && batch.weight != 0 ? 1 : batch.weight;
  }

  /// Enters this rank's micro-batch, and with `exchanges` is collective: it then tells the other
  /// ranks, on `side`, of this one and of those held back before it. A pass that `is_repeat`
  /// is weighted, but stays out of the totals, because another stage's counts the micro-batch.
  void add(MicroBatch const& batch, bool is_assumed, bool exchanges, StreamRef<Place> stream,
           StreamRef<Place> side, bool is_repeat = false) {
    if (!is_weight(batch.weight)) throw bad_weight_error(batch.weight, world_.rank());
    write(is_repeat ? MicroBatch{0} : batch, factor_of(batch), is_assumed, {}, stream, side);
    holds_back_ = !exchanges;
    if (exchanges) {
      exchange(side);
      fold(side);
    }
    folded_.record(side);
  }

  /// Collective. The first half of `add`, which leaves every rank's entry in `entries()`, for work
  /// on `side`. It does not check the weight. `accept` or `withdraw` comes next.
  void propose(MicroBatch const& batch, bool is_assumed, LedgerRemark remark,
               StreamRef<Place> stream, StreamRef<Place> side) {
    write(batch, factor_of(batch), is_assumed, remark, batch.loss != nullptr ? stream : side, side);
    exchange(side);
  }

  /// Adds the round that was last proposed to the totals.
  void accept(StreamRef<Place> side) {
    fold(side);
    folded_.record(side);
  }

  /// Leaves that round out of them.
  void withdraw(StreamRef<Place> side) { folded_.record(side); }

  /// Makes the totals right even if there was no round.
  void settle(StreamRef<Place> stream) {
    if (exchanges_ == 0) Place::zero(totals_.data(), sizeof(Totals), stream);
  }

  void clear() {
    exchanges_ = 0;
    holds_back_ = false;
  }

  /// The rounds that have been exchanged since the gradients were cleared.
  [[nodiscard]] std::uint32_t exchanges() const { return exchanges_; }
  /// Whether this rank's entry has micro-batches that the others have not heard of.
  [[nodiscard]] bool holds_back() const { return holds_back_; }
  /// The factor of this rank's entry.
  [[nodiscard]] float own_factor() const { return static_cast<float>(own_factor_); }
  /// The weights for the last round's reductions: along this rank's row, and down its column.
  [[nodiscard]] float const* shard_weights() const { return shard_weights_.data(); }
  [[nodiscard]] float const* replica_weights() const { return replica_weights_.data(); }
  /// For each rank, 1 if it has had data since the gradients were cleared, and else 0.
  [[nodiscard]] float const* had_data() const { return had_data_.data(); }
  [[nodiscard]] Totals* totals() const { return totals_.data(); }
  /// Every rank's entry in the last round, in the placement's memory.
  [[nodiscard]] std::span<LedgerEntry> entries() const { return entries_; }

 private:
  void write(MicroBatch const& batch, float factor, bool is_assumed, LedgerRemark remark,
             StreamRef<Place> stream, StreamRef<Place> side) {
    if (batch.loss != nullptr) Place::require_accessible(batch.loss, "a micro-batch's loss");
    stream.wait(folded_);  // the last round may still be using this rank's entry
    shardlib::for_each(stream, 1,
                       WriteLedgerEntry{batch, factor, holds_back_, is_assumed, remark,
                                        entries_.data() + world_.rank()});
    order_after(side, stream, written_);  // the exchange sends that entry
    own_factor_ = (holds_back_ ? own_factor_ : 0) + factor;
  }

  void exchange(StreamRef<Place> side) {
    constexpr std::size_t width = sizeof(LedgerEntry) / sizeof(double);
    std::span const all{reinterpret_cast<double*>(entries_.data()),
                        entries_.bytes() / sizeof(double)};
    world_.all_gather(all.subspan(width * static_cast<std::size_t>(world_.rank()), width), all,
                      side, "the weights of micro-batches");
  }

  void fold(StreamRef<Place> side) {
    shardlib::for_each(side, world_.size() + 1,
                       FoldLedger{entries_.data(), seated_.data(), shards_, world_.size() / shards_,
                                  row_, exchanges_ == 0, totals_.data(), shard_weights_.data(),
                                  replica_weights_.data(), had_data_.data()});
    ++exchanges_;
  }

  Group<Place> world_;
  int shards_;
  int row_;
  bool sums_;
  std::uint32_t exchanges_ = 0;
  bool holds_back_ = false;
  double own_factor_ = 0;
  Buffer<LedgerEntry, Place> entries_;
  Buffer<int, Place> seated_;
  Buffer<float, Place> shard_weights_;
  Buffer<float, Place> replica_weights_;
  Buffer<float, Place> had_data_;
  Buffer<Totals, Place> totals_;
  typename Place::Event written_;
  typename Place::Event folded_;
};

}  // namespace shardlib::detail
