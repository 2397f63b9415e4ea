#pragma once

#include <shardlib/embedding/weighing.hpp>

namespace shardlib::detail {

template <class Place>
Weighing<Place>::Weighing(Group<Place> const& world, std::optional<bool> gives_sums,
                          SourceStatus& status)
    : world_{world},
      side_{world.side_stream()},
      status_{status},
      knows_of_sums_{gives_sums.has_value()},
      ledger_{world, MeshShape{{{"replica", 1}, {"shard", world.size()}}},
              gives_sums.value_or(false)},
      findings_{local_buffer<WeighingFindings>(world, 1)} {
  status.follows_a_model = true;
  status.gives_sums = gives_sums.value_or(false);
  status.compare_weights = [this] { compare_with_model(); };
}

template <class Place>
void Weighing<Place>::begin_round(MicroBatch const& batch, int lookups, bool has_written,
                                  StreamRef<Place> stream) {
  RankStatus const& rank = RankStatus::of(world_.lineage());
  if (!knows_of_sums_ && rank.summing_models > 0) {
    throw UsageError(
        "a model has gives_sums, so the tables' gradients may be sums too. Set "
        "TableOptions::gives_sums to true if they are, and else to false.");
  }
  bool const is_assumed = lookups == 0;
  announced_lookups_ = 0;
  imply_source(world_, world_, status_.number);
  ledger_.propose(batch, is_assumed, {rank.announced_weight, has_written ? 1.0F : 0.0F}, stream,
                  side_);
  if (refuses_at_once) require_sound_round();
  if (!is_weight(batch.weight))
    late_refusal_ = std::make_exception_ptr(bad_weight_error(batch.weight, world_.rank()));

  order_after(side_, stream, handed_over_);  // it may still be reading the totals and the findings
  shardlib::for_each(side_, 1,
                     JudgeRound{ledger_.entries().data(), world_.size(), ledger_.exchanges() == 0,
                                findings_.data()});
  ledger_.accept(side_);
  announced_lookups_ = lookups;
  assumed_at_.reset();
  if (is_assumed && batch.weight != 0) assumed_at_ = rank.announcements.load();
  status_.has_bad_weight = &findings_.data()->has_bad_weight;
}

template <class Place>
void Weighing<Place>::clear() {
  ledger_.clear();
  announced_lookups_ = 0;
}

template <class Place>
void Weighing<Place>::require_sound_round() {
  std::span const entries = ledger_.entries();
  for (int rank = 0; rank < world_.size(); ++rank) {
    double const weight = entries[rank].weight;
    if (!is_weight(weight)) throw bad_weight_error(static_cast<float>(weight), rank);
  }
  for (LedgerEntry const& entry : entries) {
    if (entry.remark.has_written != 0) status_.spender = SourceStatus::Spender::outside_writer;
  }
  status_.require_unspent();
}

template <class Place>
void Weighing<Place>::compare_with_model() {
  if (ledger_.exchanges() == 0) return;
  if (world_.lineage().sources() > 1) {
    RankStatus const& rank = RankStatus::of(world_.lineage());
    bool const was_told_since = assumed_at_ && assumed_at_ != rank.announcements.load();
    world_.imply("the model's last weights");
    ledger_.propose({1}, true, {was_told_since ? rank.latest_weight.load() : 0, 0}, side_, side_);
    shardlib::for_each(side_, 1,
                       JudgeLateWeights{ledger_.entries().data(), world_.size(), findings_.data()});
    ledger_.withdraw(side_);
  }
  if (!refuses_at_once) {
    status_.has_ignored_weights = &findings_.data()->has_ignored_weights;
  } else if (findings_.data()->has_ignored_weights) {
    throw UsageError(ignored_weights_message, " Call `discard` to go on.");
  }
}

}  // namespace shardlib::detail
