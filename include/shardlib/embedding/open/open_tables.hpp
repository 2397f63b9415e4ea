#pragma once

#include <shardlib/embedding/held_blocks.hpp>
#include <shardlib/embedding/open/translator.hpp>

namespace shardlib::detail {

/// The tables of a `ShardedTables` that have open ids. It decides when their rows may change hands.
/// Calls are collective unless they say not.
template <class Place>
class OpenTables {
 public:
  /// Not collective. All must outlive it. It adds to `weight_version` whenever rows have moved.
  OpenTables(Group<Place> const& group, BlockStore<Place>& store, HeldBlocks<Place>& blocks,
             SourceStatus& status, Index& weight_version, std::uint64_t seed)
      : group_{group},
        store_{store},
        blocks_{blocks},
        status_{status},
        weight_version_{weight_version},
        translator_{group, tables_, store, seed} {
    store.before_access = [this] { show(); };
    store.after_write = [this] { note_write(); };
  }

  /// Completes the next of the `blocks`, before it is added to them.
  void add(Table const& declared, TableLayout const& layout, RowShard& shard) {
    group_.host().together("the map of a table's open ids", [&] {
      tables_.emplace_back(group_, declared, layout, store_, status_, blocks_.size(), shard.weights)
          .describe(shard);
    });
    holds_ = RowHolds{tables_.size()};
  }

  /// Not collective. Lists the ids and the counts after all the blocks.
  void list_shards() {
    for (OpenTable<Place>& table : tables_) {
      for (Shard const& shard : table.list()) blocks_.list(shard);
    }
  }

  [[nodiscard]] std::list<OpenTable<Place>> const& tables() const { return tables_; }

  /// Not collective. Whether the boxes have been shown since a lookup last changed them.
  [[nodiscard]] bool are_shown() const {
    return std::ranges::any_of(tables_, &OpenTable<Place>::is_shown);
  }

  /// @pre One of them has that name.
  IdCounts counts(std::string_view name) {
    auto const has_name = [&](OpenTable<Place> const& table) {
      return table.declared.name == name;
    };
    return std::ranges::find_if(tables_, has_name)->collect_counts();
  }

  /// Not collective. It comes before an optimizer claims some tables.
  void note_claim(std::span<TensorInfo const* const> claimed) {
    for (OpenTable<Place>& table : tables_) {
      if (!blocks_.is_claimed(table.block) &&
          std::ranges::count(claimed, blocks_.shards()[table.block].tensor) > 0)
        table.note_new_optimizer();
    }
  }

  /// Turns the batch's ids into rows.
  /// @throws UsageError on every rank if they do not fit, and then nothing has changed.
  void take(OpenIdBatch<Place>& batch) {
    settle();
    if (batch.is_empty()) return;
    if (!batch.is_evaluation) return admit(batch, true);
    translator_.begin(batch, holds_);
    translator_.sort();
    translator_.find();
    translator_.count(true);
    end_translation(batch);
  }

  /// The batch will go no further. It does not communicate, but every rank must do the same.
  void release(OpenIdBatch<Place>& batch) {
    if (batch.hold && batch.era == era_) holds_.release(batch.hold);
    batch.hold = nullptr;
  }

  /// Not collective. An evaluation holds no rows, so it looks again if any may have changed hands.
  /// Returns whether it has.
  bool refresh_evaluation(OpenIdBatch<Place>& batch) {
    if (!batch.is_evaluation || batch.is_empty() ||
        (batch.era == era_ && batch.clock == holds_.clock()))
      return false;
    translator_.begin(batch, holds_);
    translator_.find();
    end_translation(batch);
    return true;
  }

  /// Admits the batch's ids again if it has lost their rows, and returns whether it has.
  bool regain_rows(OpenIdBatch<Place>& batch) {
    if (has_its_rows(batch)) return false;
    admit(batch, false);
    return true;
  }

  /// Comes before the batch's backward.
  void require_rows(OpenIdBatch<Place> const& batch) {
    if (has_its_rows(batch)) return;
    throw UsageError(
        "a table with open ids has been loaded, or has given this lookup's rows away after later "
        "lookups overtook it. Call `backward` sooner, or look the ids up again.");
  }

  /// Not collective. It follows that backward.
  void end_backward(OpenIdBatch<Place>& batch) {
    note_use();
    has_gradients_ |= blocks_.awaits_steps();
    if (!batch.hold) return;
    bool is_kept = false;
    for (std::size_t t = 0; OpenTable<Place> const& table : tables_) {
      if (blocks_.awaits_step(table.block)) holds_.keep_for_step(batch.hold, t);
      is_kept |= blocks_.awaits_step(table.block);
      ++t;
    }
    if (!is_kept) holds_.release(batch.hold);
    batch.hold = nullptr;
  }

  /// Not collective. It comes before the gradients are cleared.
  void end_step() {
    holds_.end_step();
    if (std::exchange(has_gradients_, false)) note_use();
  }

 private:
  /// Past so many holds, it is worth asking whether their lookups still exist.
  static constexpr std::size_t many_holds = 64;

  /// Makes the boxes true, for a reader or a writer. The caches must be empty. The host waits.
  void show() {
    for (OpenTable<Place>& table : tables_) table.show(has_gradients_);
    group_.synchronize(group_.side_stream());
  }

  /// Follows a write of the boxes, or of an optimizer's.
  void note_write() {
    for (OpenTable<Place>& table : tables_) table.note_write();
    if (has_gradients_) settle();  // no lookup will come before the step
  }

  void note_use() {
    for (OpenTable<Place>& table : tables_) table.note_use();
  }

  /// Makes the maps true.
  void settle() {
    if (std::ranges::none_of(tables_, &OpenTable<Place>::was_written)) return;
    store_.vacate();
    bool has_other_ids = false;
    Index newest_use = 0;
    for (OpenTable<Place>& table : tables_) {
      table.require_sound_write(has_gradients_);
      has_other_ids |= table.has_other_ids();
      newest_use = std::max(newest_use, table.newest_use());
    }
    if (has_other_ids) {
      holds_.restart(newest_use);
      ++era_;
    }
    ++weight_version_;
    for (OpenTable<Place>& table : tables_) table.take_in_boxes();
  }

  bool has_its_rows(OpenIdBatch<Place> const& batch) {
    settle();
    if (!batch.hold) return true;
    if (batch.era != era_) return false;
    if (!batch.hold->has_lapsed) return true;
    Index newest = 0;
    for (OpenTable<Place> const& table : tables_)
      newest = std::max(newest, table.map.state().newest_evicted);
    return std::ranges::max(group_.host().all_gather("the newest evicted id", newest)) <
           batch.hold->lookup;
  }

  void admit(OpenIdBatch<Place>& batch, bool is_new) {
    holds_.drop_overtaken();
    if (holds_.in_flight() > many_holds || !surely_fits(batch))
      holds_.drop_abandoned(group_.host());
    translator_.begin(batch, holds_);
    if (is_new) translator_.sort();
    translator_.find();
    if (!surely_fits(batch)) require_room(translator_.needed());
    note_use();
    translator_.admit();
    batch.hold = holds_.take(batch.sent);
    end_translation(batch);
  }

  void end_translation(OpenIdBatch<Place>& batch) {
    translator_.write_rows();
    batch.era = era_;
    batch.clock = holds_.clock();
  }

  /// Whether there is room even if all the ids in use are distinct.
  [[nodiscard]] bool surely_fits(OpenIdBatch<Place> const& batch) const {
    for (std::size_t t = 0; OpenTable<Place> const& table : tables_) {
      IdsSent const most = holds_.sent_since_oldest(t) + batch.sent[t];
      if (most.all > table.layout.rows || most.to_a_block > table.layout.most_ids()) return false;
      ++t;
    }
    return true;
  }

  void require_room(std::vector<Index> const& own) const {
    auto const all = group_.host().all_gather_lists("the rows that open ids need", own);
    for (std::size_t t = 0; OpenTable<Place> const& table : tables_) {
      Index total = 0;
      Index most = 0;
      for (std::vector<Index> const& theirs : all) {
        total += theirs[t];
        most = std::max(most, theirs[t]);
      }
      bool const is_uneven = total <= table.layout.rows;
      if (!is_uneven || most > table.layout.most_ids()) {
        throw UsageError(
            is_uneven ? "one block of " : "", "the table ", quote(table.declared.name), " holds ",
            is_uneven ? table.layout.most_ids() : table.layout.rows, " ids, but a lookup needs ",
            is_uneven ? most : total,
            holds_.oldest(t) == nullptr
                ? ". Give it more rows, or use smaller batches."
                : ", with those in use since a lookup that awaits its backward or its step. Give "
                  "it more rows, step sooner, or end a lookup that has no backward by sending it "
                  "`{}`.");
      }
      ++t;
    }
  }

  Group<Place> group_;
  BlockStore<Place>& store_;
  HeldBlocks<Place>& blocks_;
  SourceStatus& status_;
  Index& weight_version_;
  std::list<OpenTable<Place>> tables_;
  IdTranslator<Place> translator_;
  RowHolds holds_{0};
  bool has_gradients_ = false;
  /// How many times the tables have been given other ids.
  Index era_ = 0;
};

}  // namespace shardlib::detail
