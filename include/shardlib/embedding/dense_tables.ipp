#pragma once

#include <shardlib/embedding/dense_tables.hpp>

namespace shardlib {

template <class Place>
DenseTables<Place>::DenseTables(ShardedTables<Place>& tables)
    : tables_{tables}, last_use_{tables.group().stream()} {
  std::vector<TensorInfo const*> left;
  for (std::size_t i = 0; i < tables.row_shards().size(); ++i) {
    if (tables.is_claimed(i)) continue;
    Shard const& shard = tables.shards()[i];
    if (tables.row_shards()[i].is_open()) {
      throw UsageError("the table ", detail::quote(shard.tensor->name),
                       " has open ids, whose rows change hands under a dense optimizer's state. "
                       "Give it a sparse optimizer, before making the `DenseTables`.");
    }
    if (tables.row_store().has_home(i)) {
      throw UsageError("the table ", detail::quote(shard.tensor->name),
                       " has its home beyond memory, but a dense optimizer needs all its rows in "
                       "each step. Give it a sparse optimizer, before making the `DenseTables`.");
    }
    indices_.push_back(i);
    shards_.push_back(shard);
    left.push_back(shard.tensor);
    size_ += detail::round_up(shard.part.size(), detail::block_size);
  }
  gradients_ = detail::FlatStorage<Place>::uneven(group(), size_, DType::float32, Place::memory,
                                                  "the tables' dense gradients");
  for (auto* next = static_cast<float*>(gradients_.data()); Shard const& shard : shards_) {
    parameters_.push_back(
        {shard,
         std::exchange(next, next + detail::round_up(shard.part.size(), detail::block_size))});
  }
  if (!left.empty()) static_cast<void>(claim_.emplace(tables.claim(left, nullptr)));
}

template <class Place>
void DenseTables<Place>::begin_access(StreamRef<Place> stream) {
  tables_.begin_update(stream);  // none of these tables has a cache
  // Building them again would undo a clip.
  if (std::exchange(built_version_, gradient_version()) == gradient_version()) return;
  Place::zero(gradients_.data(), detail::bytes_of(size_, DType::float32), stream);
  for (std::size_t i = 0; i < indices_.size(); ++i) {
    auto const [sums, rows, count] = tables_.row_gradient(indices_[i]);
    detail::Loops<Place>::for_each_row(
        stream, count,
        detail::WriteRowSums{sums, static_cast<float*>(parameters_[i].gradient), sums.width, rows});
  }
  last_use_.record(stream);
}

template <class Place>
void DenseTables<Place>::clear_gradients(StreamRef<Place> stream) {
  tables_.clear_gradients(stream);
  last_use_.record(stream);
}

}  // namespace shardlib
