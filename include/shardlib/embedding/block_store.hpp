#pragma once

#include <shardlib/embedding/row_cache.hpp>
#include <shardlib/embedding/table_layout.hpp>
#include <shardlib/tensor/scratch.hpp>

#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <span>
#include <vector>

namespace shardlib {

/// What the caches of one table have done since they were made, summed over all its blocks.
struct CacheReport {
  /// The ids that lookups have brought to the blocks, after the senders have merged any repeats.
  Index ids = 0;
  /// The rows that those lookups had to fetch from the home.
  Index misses = 0;
  /// The rows that the caches can hold now. That is more than the plan says if a call needed more.
  Index rows = 0;

  /// Adds the counts of other caches.
  CacheReport& operator+=(CacheReport const& other) {
    return *this = {ids + other.ids, misses + other.misses, rows + other.rows};
  }

  /// The share of ids that cost no fetch, or 1 if there were none.
  [[nodiscard]] double hit_rate() const {
    return ids == 0 ? 1 : 1 - static_cast<double>(misses) / static_cast<double>(ids);
  }
};

namespace detail {

/// What a lookup wants of one block that has a cache.
struct WantedOfBlock {
  std::size_t block;
  WantedRows wanted;
};

/// Where the rows of a rank's blocks are, with their optimizers' state: in the placement's memory,
/// or in a home behind a cache. It works in the order of the group's side stream.
///
/// A call has its rows until the next call on that block, and nothing is pinned. So a lookup and an
/// update each ask for their rows when they need them, which costs little if those have not left.
template <class Place>
class BlockStore final : public RowStore<Place> {
 public:
  /// Files go in `folder`.
  BlockStore(Group<Place> const& group, Path folder);
  BlockStore(BlockStore const&) = delete;
  BlockStore& operator=(BlockStore const&) = delete;
  ~BlockStore();

  /// Throws if the placement or the folder rules the table's home out.
  void require_possible(Table const& table, TableLayout const& layout) const;
  /// What a block of the table takes of the placement's memory, before any optimizer.
  [[nodiscard]] static std::size_t bytes_for(Table const& table, TableLayout const& layout,
                                             Box const& box);

  /// Collective. Makes this rank's blocks of the next table, or an empty one, and returns them as
  /// shards. Their first values are queued on the group's stream; an open table's are zeros.
  std::vector<Shard> add(Table const& table, TableLayout const& layout, std::uint64_t seed);

  /// Where a lookup reads a block's weights, at the places that `fetch` has found.
  [[nodiscard]] void const* weights(std::size_t block) const;
  [[nodiscard]] bool has_cache(std::size_t block) const { return blocks_[block].cache != nullptr; }

  /// Brings a lookup's rows in, and finds their places.
  void fetch(std::span<WantedOfBlock> all);
  /// Starts on that. On a CPU a thread does it, and uses `all` until the store's next call.
  void start_fetching(std::span<WantedOfBlock> all);
  void finish_fetching() noexcept;

  /// Sends all changed rows home, and empties the caches.
  void vacate();

  /// The error of a file of this rank's that has lost rows, if one has.
  [[nodiscard]] std::exception_ptr file_fault();

  /// All of a block's rows: the weights, and then the state. Call `vacate` before using them.
  [[nodiscard]] std::vector<RowArray> arrays_at_home(std::size_t block) const;

  /// This rank's share of one block's report. The host waits for the side stream.
  [[nodiscard]] CacheReport report(std::size_t block);

  [[nodiscard]] bool has_home(std::size_t block) const override {
    return blocks_[block].home != TableHome::memory;
  }
  [[nodiscard]] std::shared_ptr<void> add_state(std::size_t block, Index width,
                                                void* memory) override;
  PlacedRows for_writing(std::size_t block, Index const* rows, Index count,
                         StreamRef<Place> stream) override;
  void begin_access(StreamRef<Place> stream) override;
  void end_write(StreamRef<Place> stream) override;

  /// @{
  /// If they are set, those two call them on the side stream, while the caches are empty.
  std::function<void()> before_access;
  std::function<void()> after_write;
  /// @}

 private:
  struct Block {
    TensorInfo const* table;
    Index rows;
    TableHome home;
    /// If its home is the placement's memory: the weights, and then those with the state.
    Buffer<std::byte, Place> memory{};
    std::vector<RowArray> arrays{};
    /// Null unless the block has a home, and some rows.
    std::unique_ptr<RowCache<Place>> cache{};
    /// Of the rows that `for_writing` was last asked for.
    Scratch<Index, Place> places{};
  };

  static Index stored_rows(TableLayout const& layout, Box const& box) {
    return layout.is_open ? layout.stored_rows() : box.sizes[0];
  }
  /// Returns the address of the new block's weights.
  void* add_block(Table const& table, TableLayout const& layout, Box const& box);
  /// Calls `visit(MappedFile&)` for each of this rank's files.
  void for_each_file(Callback<void(MappedFile&)> visit) const;
  [[nodiscard]] double file_bytes() const;
  /// Tells the files whether the host has room to keep all of them dirty.
  void weigh_files() const;
  /// Zeros for one of a block's arrays, which errors call `what`.
  [[nodiscard]] RowHome make_home(Block const& block, Index width, DType dtype,
                                  std::string const& what) const;

  Group<Place> group_;
  StreamRef<Place> side_;
  Path folder_;
  std::deque<TensorInfo> tables_;
  std::deque<Block> blocks_;
  /// The first table that has a home, if any has.
  TensorInfo const* first_with_home_ = nullptr;
  /// The bytes in the files of all this host's ranks, for each one in this rank's.
  double host_share_ = 1;
  /// An update has reached a table with a home since the last `vacate`. All ranks agree on it.
  bool are_homes_stale_ = false;
  std::future<void> fetching_;
  typename Place::Event handed_over_;
};

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/block_store.ipp>
#endif
