#pragma once

#include <shardlib/embedding/open/eviction.hpp>
#include <shardlib/embedding/open/open_table.hpp>
#include <shardlib/embedding/open/row_holds.hpp>
#include <shardlib/tensor/segment_sorter.hpp>

#include <list>
#include <optional>

namespace shardlib::detail {

/// What one `Lookup` has of the open tables. It keeps its ids, so that it can ask for them again.
template <class Place>
struct OpenIdBatch {
  bool is_evaluation = false;
  /// For each open table, the ids that this rank has received, which become their rows.
  std::vector<std::span<Index>> rows{};
  /// For each open table, what all ranks have sent it.
  std::vector<IdsSent> sent{};
  /// Null in an evaluation, and if no rank has sent an id.
  RowHolds::Hold hold{};
  /// How many times the tables had been given other ids, and the last lookup's number, when the
  /// rows were found.
  /// @{
  Index era = 0;
  Index clock = 0;
  /// @}

  Scratch<BatchState, Place> states{};
  Scratch<Position, Place> numbers{};
  Scratch<Index, Place> distinct_ids{};

  [[nodiscard]] bool is_empty() const {
    return std::ranges::all_of(sent, [](IdsSent each) { return each.all == 0; });
  }
  [[nodiscard]] std::size_t bytes() const {
    return states.bytes() + numbers.bytes() + distinct_ids.bytes();
  }
};

/// Queues the steps of admission.hpp and eviction.hpp on the side stream. Call `begin`, `sort`
/// unless the batch has been sorted before, and `find`. Then call `admit` or not, and `write_rows`.
template <class Place>
class IdTranslator {
 public:
  /// All must outlive it.
  IdTranslator(Group<Place> const& group, std::list<OpenTable<Place>>& tables,
               BlockStore<Place>& store, std::uint64_t seed)
      : group_{group}, side_{group.side_stream()}, tables_{tables}, store_{store}, seed_{seed} {}

  void begin(OpenIdBatch<Place>& batch, RowHolds const& holds) {
    store_.finish_fetching();  // its thread reads the rows
    lay_out(batch);
    Index const total = ids_.size;
    bits_.host.assign(tables_.size(), 64);
    sort_ = sorter_.prepare(group_, ids_, bits_.upload(group_, side_), side_);
    batch.states.reserve(group_, ids_.count, side_);
    batch.numbers.reserve(group_, total, side_);
    batch.distinct_ids.reserve(group_, total, side_);
    distinct_rows_.reserve(group_, total, side_);
    marks_.reserve(group_, total, side_);
    new_rows_.reserve(group_, total, side_);
    batches_.host.clear();
    for (std::size_t t = 0; OpenTable<Place> & table : tables_) {
      Index const first = starts_.host[t];
      Index const size = std::ssize(batch.rows[t]);
      RowHold const* const oldest = holds.oldest(t);
      batches_.host.push_back({.map = table.map.view(),
                               .state = batch.states.data() + t,
                               .table_limit = table.layout.rows,
                               .block_limit = table.layout.most_ids(),
                               .now = holds.clock() + 1,
                               .oldest_in_use = oldest ? oldest->lookup : holds.clock() + 1,
                               .queue_end = table.map.make_room(batch.is_evaluation ? 0 : size),
                               .size = size,
                               .rows = batch.rows[t].data(),
                               .keys = sort_.keys + first,
                               .order = sort_.order + first,
                               .runs = sort_.runs + first,
                               .first = first,
                               .numbers = batch.numbers.data() + first,
                               .distinct_ids = batch.distinct_ids.data() + first,
                               .distinct_rows = distinct_rows_.data() + first,
                               .marks = marks_.data() + first,
                               .new_rows = new_rows_.data() + first});
      ++t;
    }
    batches_.upload(group_, side_);
  }

  void sort() {
    run<KeyIds>(ids_);
    sorter_.sort(group_, sort_, 64, side_);
    run<ListDistinctIds>(ids_);
  }

  /// It changes no map.
  void find() {
    run<FindIds>(ids_);
    sorter_.inclusive_sum(group_, marks_.data(), ids_.size, side_);
    shardlib::for_each(side_, ids_.count,
                       WeighBatches{batches_.data(), own_part(room_in(demands_))});
  }

  /// For each table, the rows that this rank's block must keep. The host waits.
  std::vector<Index> const& needed() {
    needed_.host.resize(tables_.size());
    shardlib::for_each(side_, ids_.count,
                       CountNeededRows{batches_.data(), needed_.reserve(group_, side_)});
    needed_.download(group_, side_);
    return needed_.host;
  }

  /// Collective. The ids must fit.
  void admit() {
    run<DequeueHits>(ids_);
    shardlib::for_each(side_, ids_.count, PlanEvictions{batches_.data(), share(room_in(demands_))});
    for (int round = 0; round < rounds_; ++round) {
      FromAllRanks const samples = room_in(samples_);
      shardlib::for_each(side_, ids_.count * round_samples,
                         SampleWindows{batches_.data(), own_part(samples)});
      shardlib::for_each(side_, ids_.count * round_samples,
                         NarrowWindows{batches_.data(), share(samples)});
    }
    run<PickEvicted>(evicted_);
    run<FreeEvicted>(evicted_);
    run<AdmitIds>(ids_);
    for (std::size_t t = 0; OpenTable<Place> & table : tables_)
      table.map.take_room(batches_.host[t++].size);
    count(false);
    write_fresh_rows();
  }

  void count(bool is_evaluation) {
    shardlib::for_each(side_, ids_.count, CountBatches{batches_.data(), is_evaluation});
  }

  void write_rows() { run<WriteRowsOfIds>(ids_); }

 private:
  /// Bounds each table's ids and evictions on this rank, and the rounds on all.
  void lay_out(OpenIdBatch<Place> const& batch) {
    std::size_t const count = tables_.size();
    starts_.host.assign(2 * (count + 1), 0);
    std::span const evicted = std::span{starts_.host}.subspan(count + 1);
    rounds_ = 0;
    is_spread_ = false;
    for (std::size_t t = 0; OpenTable<Place> const& table : tables_) {
      Index const blocks = std::ssize(table.layout.ranks);
      Index const most = std::min(batch.sent[t].all, table.layout.most_ids());
      rounds_ = std::max(rounds_, rounds_to_settle(most, blocks));
      is_spread_ |= blocks > 1;
      starts_.host[t + 1] = starts_.host[t] + std::ssize(batch.rows[t]);
      evicted[t + 1] = evicted[t] + std::min(most, table.map.view().usable_rows);
      ++t;
    }
    Index const* const starts = starts_.upload(group_, side_);
    ids_ = {starts, std::ssize(tables_), starts_.host[count]};
    evicted_ = {starts + count + 1, std::ssize(tables_), evicted.back()};
  }

  template <class Step>
  void run(Ragged const& segments) {
    for_each_in(side_, segments, InEachBlock<Step>{batches_.data()});
  }

  /// If each table has one block, no rank needs to hear from another.
  template <class T>
  FromAllRanks<T> room_in(Scratch<T, Place>& memory) {
    int const ranks = is_spread_ ? group_.size() : 1;
    return {memory.reserve(group_, ranks * ids_.count, side_), ranks,
            is_spread_ ? group_.rank() : 0, ids_.count};
  }

  template <class T>
  static T* own_part(FromAllRanks<T> const& all) {
    return all.data + all.own_rank * all.tables;
  }

  template <class T>
  FromAllRanks<T> share(FromAllRanks<T> const& all) {
    if (is_spread_) {
      group_.all_gather(own_part(all), all.data, all.tables * Index{sizeof(T) / sizeof(Index)},
                        DType::int64, side_, "the oldest open ids");
    }
    return all;
  }

  void write_fresh_rows() {
    fresh_.host.clear();
    fresh_starts_.host.assign(1, 0);
    for (std::size_t t = 0; OpenTable<Place> const& table : tables_) {
      BlockBatch const& batch = batches_.host[t++];
      Index const most = std::min(batch.size, batch.block_limit);
      auto const [places, arrays] = store_.for_writing(table.block, batch.new_rows, most, side_);
      for (std::size_t k = 0; most > 0 && k < arrays.size(); ++k) {
        fresh_.host.push_back({arrays[k], k == 0, TableInit::of(table.declared),
                               RandomKey{seed_, table.declared.name}, batch.state, batch.map.ids,
                               batch.new_rows, places});
        fresh_starts_.host.push_back(fresh_starts_.host.back() + most * arrays[k].width);
      }
    }
    Ragged const elements{fresh_starts_.upload(group_, side_), std::ssize(fresh_.host),
                          fresh_starts_.host.back()};
    for_each_in(side_, elements,
                WriteFreshRows{fresh_.upload(group_, side_), Place::memory != Memory::device});
  }

  Group<Place> group_;
  StreamRef<Place> side_;
  std::list<OpenTable<Place>>& tables_;
  BlockStore<Place>& store_;
  std::uint64_t seed_;

  /// A segment for each table, of its ids and of the most rows that it evicts. Both lie in
  /// `starts_`.
  /// @{
  Ragged ids_{};
  Ragged evicted_{};
  /// @}
  Mirror<Index, Place> starts_;
  int rounds_ = 0;
  bool is_spread_ = false;
  Mirror<BlockBatch, Place> batches_;
  Mirror<std::uint8_t, Place> bits_;
  SegmentSorter<Place> sorter_;
  SegmentSort sort_{};
  Scratch<MapIndex, Place> distinct_rows_;
  Scratch<std::uint64_t, Place> marks_;
  Scratch<Index, Place> new_rows_;
  Scratch<BlockDemand, Place> demands_;
  Mirror<Index, Place> needed_;
  Scratch<WindowSamples, Place> samples_;
  Mirror<FreshRows, Place> fresh_;
  Mirror<Index, Place> fresh_starts_;
};

}  // namespace shardlib::detail
