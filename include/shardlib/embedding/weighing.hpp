#pragma once

#include <shardlib/tensor/ledger.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <exception>
#include <optional>
#include <utility>

// Note [Weighing]
// Ranks tell each other the weight of each micro-batch through the ledger, and a kernel judges what
// they have told. A CPU's host sees the same memory, and refuses at once. A GPU's would have to
// wait, so there the findings make the step apply nothing, and reading its report throws.

namespace shardlib::detail {

/// What the rounds since the gradients were cleared have shown. It is the same on every rank.
struct WeighingFindings {
  /// The sum of all ranks' weights in the last round.
  double round_weight;
  /// The weight of a model's micro-batch during the first pass that was not announced.
  float model_weight;
  /// No model had been told a weight when the first pass began.
  bool precedes_model;
  /// Passes that were taken to weigh 1 came while a model's micro-batches had unequal weights.
  bool has_ignored_weights;
  bool has_bad_weight;

  /// A pass that is taken to weigh 1 is right only while the model's all weigh the same.
  SHARDLIB_HOST_DEVICE void compare(LedgerEntry const& entry) {
    float const weight = entry.remark.model_weight;
    if (entry.assumed == 0 || entry.weight == 0 || weight == 0) return;
    if (model_weight == 0) model_weight = weight;
    has_ignored_weights |= weight != model_weight;
  }
};

/// Adds a round to the findings, and empties it if any rank's weight is bad.
struct JudgeRound {
  LedgerEntry* entries;
  int ranks;
  bool is_first;
  WeighingFindings* findings;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    WeighingFindings found = is_first ? WeighingFindings{0, 0, true, false, false} : *findings;
    double weight = 0;
    bool is_bad = false;
    for (int rank = 0; rank < ranks; ++rank) {
      LedgerEntry const entry = entries[rank];
      add_in_order(weight, entry.weight);
      is_bad |= !is_weight(entry.weight);
      if (is_first && entry.remark.model_weight != 0) found.precedes_model = false;
      found.compare(entry);
    }
    for (int rank = 0; is_bad && rank < ranks; ++rank) entries[rank] = {};
    found.round_weight = is_bad ? 0 : weight;
    found.has_bad_weight |= is_bad;
    *findings = found;
  }
};

/// Compares the weights that a model was told after the tables' last pass.
struct JudgeLateWeights {
  LedgerEntry const* entries;
  int ranks;
  WeighingFindings* findings;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    WeighingFindings found = *findings;
    for (int rank = 0; found.precedes_model && rank < ranks; ++rank) found.compare(entries[rank]);
    findings->model_weight = found.model_weight;
    findings->has_ignored_weights = found.has_ignored_weights;
  }
};

/// Weighs the micro-batches of tables on the group's side stream, and checks them against those of
/// a model beside the tables. The host never waits. See Note [Weighing].
template <class Place>
class Weighing {
 public:
  /// `status` is the tables', and must outlive it. It is ready once the group's stream has been
  /// waited for.
  Weighing(Group<Place> const& world, std::optional<bool> gives_sums, SourceStatus& status);
  Weighing(Weighing const&) = delete;
  Weighing& operator=(Weighing const&) = delete;

  /// Collective. Enters a micro-batch that has the backward of so many `lookups`. With 0, nobody
  /// has announced it, and its weight is assumed. `has_written` says that a caller has written
  /// weights that still have gradients, which only a CPU can tell.
  void begin_round(MicroBatch const& batch, int lookups, bool has_written, StreamRef<Place> stream);

  /// Whether the next lookup's backward belongs to a micro-batch that was announced.
  [[nodiscard]] bool is_announced() const { return announced_lookups_ > 0; }
  /// Whether this rank's announced micro-batch has no data, and so needs no gradients.
  [[nodiscard]] bool weighs_nothing() const { return is_announced() && ledger_.own_factor() == 0; }
  void end_lookup() { announced_lookups_ -= is_announced() ? 1 : 0; }

  /// The error for a bad weight that this rank has given on a GPU since the last call, or null. The
  /// caller raises it on all ranks.
  [[nodiscard]] std::exception_ptr take_late_refusal() {
    return std::exchange(late_refusal_, nullptr);
  }

  /// Makes the totals right on the side stream, even if there was no round.
  void settle() { ledger_.settle(side_); }
  void clear();

  /// In the placement's memory: what each rank's gradients of the last round are multiplied by, the
  /// sum of that round's weights, and the sums over all rounds.
  /// @{
  [[nodiscard]] float const* factors() const { return ledger_.shard_weights(); }
  [[nodiscard]] double const* round_weight() const { return &findings_.data()->round_weight; }
  [[nodiscard]] Totals const* totals() const { return ledger_.totals(); }
  /// @}

 private:
  static constexpr bool refuses_at_once = Place::memory != Memory::device;

  /// For a host that can read the round.
  void require_sound_round();
  /// Collective. Comes before the tables step with no model beside them.
  void compare_with_model();

  Group<Place> world_;
  StreamRef<Place> side_;
  SourceStatus& status_;
  bool knows_of_sums_;
  Ledger<Place> ledger_;
  Buffer<WeighingFindings, Place> findings_;
  typename Place::Event handed_over_;
  /// How many more lookups belong to the micro-batch that was last announced.
  int announced_lookups_ = 0;
  /// If this rank's last pass had data and was not announced, `RankStatus::announcements` then.
  std::optional<Index> assumed_at_;
  std::exception_ptr late_refusal_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/weighing.ipp>
#endif
