#pragma once

#include <shardlib/device/buffer.hpp>
#include <shardlib/device/loops.hpp>

#include <cstdint>
#include <memory>
#include <vector>

namespace shardlib::detail {

/// Gathers a formula for each of many arrays, so that one launch can serve them all.
template <class Formula, class Place>
class TaskTable {
 public:
  void add(Formula const& formula, Index count) {
    if (count == 0) return;
    pending_.push_back({formula, count, block_count_});
    block_count_ += ceil_div(count, block_size);
  }

  /// Copies the tasks to the placement's memory. Call it once, after the last `add`.
  void upload(StreamRef<Place> stream, std::shared_ptr<Allocator> const& allocator) {
    std::vector<std::uint32_t> tiles;
    std::uint32_t task = 0;
    for (Index block = 0; block < block_count_; block += TaskList<Formula>::blocks_per_tile) {
      while (task + 1 < pending_.size() && pending_[task + 1].first_block <= block) ++task;
      tiles.push_back(task);
    }
    tasks_ = {std::ssize(pending_), stream, allocator};
    tile_tasks_ = {std::ssize(tiles), stream, allocator};
    Place::copy(tasks_.data(), pending_.data(), tasks_.bytes(), stream);
    Place::copy(tile_tasks_.data(), tiles.data(), tile_tasks_.bytes(), stream);
    pending_ = std::vector<Task<Formula>>{};
  }

  [[nodiscard]] TaskList<Formula> list() const {
    return {tasks_.data(), tasks_.size(), block_count_, tile_tasks_.data()};
  }

 private:
  std::vector<Task<Formula>> pending_;
  Index block_count_ = 0;
  Buffer<Task<Formula>, Place> tasks_;
  Buffer<std::uint32_t, Place> tile_tasks_;
};

}  // namespace shardlib::detail
