#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/device/placement.hpp>

#include <memory>
#include <span>

namespace shardlib {

/// Rows that lie end to end: a block's weights, or one kind of its optimizer's state.
struct RowArray {
  void* data;   ///< The first row.
  Index width;  ///< The elements of a row, which is 1 for state that has a number for each row.
  DType dtype;  ///< State is float32.
};

/// Where kernels find some of a block's rows, in the placement's memory.
struct PlacedRows {
  /// For each row that was asked for, its index in the arrays. `no_row` stays as it is.
  Index const* places;
  /// The weights, and then the state in the order in which it was added.
  std::span<RowArray const> arrays;
};

/// What an optimizer needs of a `RowSource` whose blocks may have a home beyond the placement's
/// memory, with a cache in front. Shards then point at the home, and a row moves together with its
/// state. A source offers one as `row_store()`. Blocks are numbered as in `row_shards()`.
template <class Place>
class RowStore {
 public:
  /// Whether the block's table has such a home. Every rank gives the same answer for a table.
  [[nodiscard]] virtual bool has_home(std::size_t block) const = 0;

  /// Not collective. Ties fp32 state of `width` elements to each of a block's rows, for as long as
  /// the result is held. The state is at `memory`, unless the block has a home. The result then
  /// points at zeros in another home of that kind.
  [[nodiscard]] virtual std::shared_ptr<void> add_state(std::size_t block, Index width,
                                                        void* memory) = 0;

  /// Not collective. Brings rows into the block's cache, if it has one, for work on `stream` that
  /// may change them. They stay until the source's `end_update`.
  virtual PlacedRows for_writing(std::size_t block, Index const* rows, Index count,
                                 StreamRef<Place> stream) = 0;

  /// @{
  /// Collective. As `ShardSource` says, for the state that is at home.
  virtual void begin_access(StreamRef<Place> stream) = 0;
  virtual void end_write(StreamRef<Place> stream) = 0;
  /// @}

 protected:
  ~RowStore() = default;
};

}  // namespace shardlib
