#pragma once

#include <shardlib/embedding/block_store.hpp>
#include <shardlib/embedding/open/block_map.hpp>
#include <shardlib/embedding/open/row_mover.hpp>
#include <shardlib/tensor/row_source.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <array>
#include <deque>
#include <optional>

namespace shardlib::detail {

/// One rank's part of a table with open ids: its map, and its saved form. Unless a call says
/// otherwise it is collective, the host waits, and the table's cache must be empty. See Note [The
/// saved form].
template <class Place>
class OpenTable {
 public:
  /// Not collective. `weights` is the block of that `number` in the `store`, and may be empty.
  OpenTable(Group<Place> const& group, Table const& table, TableLayout const& cut,
            BlockStore<Place>& store, SourceStatus& status, std::size_t number,
            Shard const& weights)
      : declared{table},
        layout{cut},
        block{number},
        map{group, cut, !weights.part.empty()},
        group_{group},
        side_{group.side_stream()},
        store_{store},
        status_{status},
        weights_{weights},
        box_rows_{weights.part.empty() ? 0 : weights.box.sizes[0]},
        numbers_{local_buffer<Index>(group, std::ssize(count_names) + 1)} {
    Place::zero(numbers_.data(), numbers_.bytes(), group.stream());
  }

  Table const& declared;
  TableLayout const& layout;
  std::size_t block;
  BlockMap<Place> map;

  /// Not collective. Completes the table's block.
  void describe(RowShard& shard) const {
    shard.ids = map.view().ids;
    shard.ids_checksum = state_checksum();
    shard.spare_rows = box_rows_ == 0 ? 0 : layout.stored_rows() - box_rows_;
  }

  /// Not collective, and called once. Returns the tensors that are saved beside the weights.
  std::vector<Shard> list() {
    std::vector<Shard> shards;
    auto const add = [&](std::string_view suffix, Shape const& shape) {
      TensorInfo const& info =
          infos_.emplace_back(TensorInfo{concat(declared.name, suffix), shape});
      status_.ownerships[info.name] = {weights_.tensor};
      return &info;
    };
    auto& tied = status_.inseparable.emplace_back(std::vector{weights_.tensor});
    Box const box{{weights_.box.offsets[0]}, {weights_.box.sizes[0]}};
    for (auto const& [suffix, data] : {std::pair{open_ids_suffix, map.view().ids},
                                       {std::string_view{".last_uses"}, map.view().last_uses}}) {
      tied.push_back(add(suffix, {declared.rows}));
      shards.push_back({tied.back(), box, {0, box_rows_}, data, DType::int64, Place::memory});
    }
    for (Index* number = numbers_.data(); char const* const suffix : count_names) {
      shards.push_back(
          {add(suffix, {}), {}, {0, 1}, number++, DType::int64, Place::memory, group_.rank() == 0});
    }
    return shards;
  }

  /// Adds what all blocks have counted to the counts that are saved, and returns those. The cache
  /// need not be empty.
  IdCounts collect_counts() {
    MapState const own = map.state();
    map.set_state({{.held = own.counts.held}, own.newest_evicted});
    std::array<Index, count_names.size()> saved{};
    read_back(group_, saved.data(), numbers_.data(), sizeof(saved), side_);
    Index held = 0;
    for (IdCounts const& part : group_.host().all_gather("the counts of open ids", own.counts)) {
      held += part.held;
      saved = {saved[0] + part.hits, saved[1] + part.admissions, saved[2] + part.evictions,
               saved[3] + part.misses};
    }
    Place::copy(numbers_.data(), saved.data(), sizeof(saved), side_);
    return {was_written() ? survey().held : held, saved[0], saved[1], saved[2], saved[3]};
  }

  /// Makes the boxes true, for a reader or a writer.
  void show(bool has_gradients) {
    // While gradients wait, a step may have changed the rows at any time.
    if (truth_ == Truth::map || (truth_ == Truth::both && has_gradients)) lodge_guests();
    if (!status_.spoiled.contains(weights_.tensor)) reconcile_state();
    collect_counts();
  }

  /// @{
  /// Not collective. They note that rows have changed, that the boxes have, and that the table has
  /// a new optimizer, whose zeros suit any ids.
  void note_use() { truth_ = Truth::map; }
  void note_write() {
    if (truth_ == Truth::map) return;
    truth_ = Truth::boxes;
    survey_.reset();
  }
  void note_new_optimizer() { set_state_checksum(0); }
  /// @}

  [[nodiscard]] bool is_shown() const { return truth_ != Truth::map; }
  [[nodiscard]] bool was_written() const { return truth_ == Truth::boxes; }
  [[nodiscard]] bool has_other_ids() {
    return was_written() && survey().checksum != mapped_checksum_;
  }
  [[nodiscard]] Index newest_use() { return survey().newest_use; }

  /// Throws if the map cannot follow what has been written.
  void require_sound_write(bool has_gradients) {
    std::string const name = quote(declared.name);
    if (has_other_ids() && has_gradients) {
      status_.spoiled.insert(weights_.tensor);
      throw UsageError("the ids of ", name, " were written between a backward pass and its step. ",
                       "Call `discard`, and load the table.");
    }
    if (!was_written() || reconcile_state()) return;
    throw UsageError("the optimizer of ", name,
                     " was loaded with the state of other ids than that ",
                     "table has. Load both from one checkpoint, with no lookup in between.");
  }

  /// Makes the map true. If that fails midway, the table is spoiled.
  void take_in_boxes() {
    if (has_other_ids()) {
      send_rows_home();
    } else if (was_written()) {
      move(guests_back_);
    }
    truth_ = Truth::map;
  }

 private:
  enum class Truth : std::uint8_t { map, both, boxes };

  /// In the order of `IdCounts`.
  static constexpr std::array count_names{".hits", ".admissions", ".evictions", ".misses"};

  [[nodiscard]] Index* state_checksum() const { return numbers_.data() + count_names.size(); }

  void set_state_checksum(Index checksum) {
    last_state_checksum_ = checksum;
    group_.synchronize(side_);
    Place::copy(state_checksum(), &checksum, sizeof(checksum), side_);
  }

  BoxSurvey const& survey() {
    if (!survey_)
      survey_ = survey_boxes(group_.host(), map.first_rows(box_rows_), weights_.box.offsets[0]);
    return *survey_;
  }

  void lodge_guests() {
    Lodging plan = plan_lodging(group_.host(), map.places(), map.first_rows(box_rows_).last_uses,
                                box_rows_, rows_at_once());
    move(plan.wipes);
    move(plan.guests);
    guests_back_ = {std::move(plan.guests.received), std::move(plan.guests.sent),
                    plan.guests.rounds};
    survey_.reset();
    mapped_checksum_ = survey().checksum;
    set_state_checksum(mapped_checksum_);
    truth_ = Truth::both;
  }

  void send_rows_home() {
    Homecoming const plan =
        plan_homecoming(group_.host(), layout, declared.name, map.first_rows(box_rows_),
                        map.view().usable_rows, rows_at_once());
    // Rows that are half moved belong to no checksum.
    mapped_checksum_ = ~survey().checksum;
    set_state_checksum(mapped_checksum_);
    status_.spoiled.insert(weights_.tensor);
    move(plan.moves);
    group_.host().together("the ids of a table", [&] { map.adopt(declared.name, plan.free_rows); });
    status_.spoiled.erase(weights_.tensor);
  }

  /// Zeroes the optimizer's state if a write has left it out and replaced the ids. It returns false
  /// if that state was written too, and belongs to other ids than the boxes have.
  bool reconcile_state() {
    Index const wanted = survey().checksum;
    Index found = 0;
    read_back(group_, &found, state_checksum(), sizeof(found), side_);
    std::vector<RowArray> const arrays = store_.arrays_at_home(block);
    if (found != wanted && found != last_state_checksum_ && arrays.size() > 1) return false;
    for (std::size_t k = 1; found != wanted && box_rows_ > 0 && k < arrays.size(); ++k) {
      std::size_t const bytes = bytes_of(layout.stored_rows() * arrays[k].width, arrays[k].dtype);
      if (weights_.memory == Memory::device) {
        Place::zero(arrays[k].data, bytes, side_);
      } else {
        Cpu::zero(arrays[k].data, bytes, {});
      }
    }
    set_state_checksum(wanted);
    return true;
  }

  /// The moves stage no more than a few megabytes, or a quarter of a block.
  [[nodiscard]] Index rows_at_once() const {
    constexpr Index most_floats = Index{1} << 20;
    return std::min(most_floats / declared.width, layout.block_rows / 4) + 1;
  }

  void move(RowMoves const& moves) const {
    std::vector<RowArray> arrays = store_.arrays_at_home(block);
    for (Index* const data : {map.view().ids, map.view().last_uses})
      arrays.push_back({data, 1, DType::int64});
    RowMover<Place>{group_}.run(moves, arrays);
  }

  Group<Place> group_;
  StreamRef<Place> side_;
  BlockStore<Place>& store_;
  SourceStatus& status_;
  Shard weights_;
  Index box_rows_;
  std::deque<TensorInfo> infos_;
  /// The counts, and then `RowShard::ids_checksum`.
  Buffer<Index, Place> numbers_;
  /// What that checksum was last set to here. Anything else has been loaded.
  Index last_state_checksum_ = 0;
  /// That of the boxes when they were completed from the map.
  Index mapped_checksum_ = 0;
  RowMoves guests_back_;
  Truth truth_ = Truth::map;
  std::optional<BoxSurvey> survey_;
};

}  // namespace shardlib::detail
