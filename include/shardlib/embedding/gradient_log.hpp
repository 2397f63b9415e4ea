#pragma once

#include <shardlib/tensor/row_source.hpp>
#include <shardlib/tensor/scratch.hpp>

#include <cstring>
#include <limits>
#include <span>
#include <vector>

namespace shardlib::detail {

/// One use of a table's row: it gets `weight` times a row of the gradients that have arrived.
struct RowUse {
  Index row;
  std::uint32_t arrival;
  float weight;
};

/// A radix sort of the uses of a block with so many `rows`. It keeps the order of each row's uses.
void sort_by_row(std::vector<RowUse>& uses, std::vector<RowUse>& spare, Index rows);

/// The gradient of one block of a table, as it has arrived since the last step: the gradients of
/// the answers that the block gave, and which of its rows made each. Its size follows the ids.
template <class Place>
class GradientLog {
 public:
  GradientLog(Index rows, Index width) : rows_{rows}, width_{width} {}

  /// Makes room for so many more segments and ids, once for all the `add`s of a pass.
  void expect(Group<Place> const& group, Index arrivals, Index uses, StreamRef<Place> stream) {
    if (arrivals_ + arrivals > std::numeric_limits<std::uint32_t>::max()) {
      throw UsageError("a table has had over 2^32 gradients since its last step. Step more often.");
    }
    arrived_.reserve(group, (arrivals_ + arrivals) * width_, stream, arrivals_ * width_);
    Index const held = std::ssize(uses_);
    if (std::cmp_greater(held + uses, uses_.capacity()))
      uses_.reserve(static_cast<std::size_t>(with_slack(held + uses)));
  }

  /// Notes a request, in host memory, and returns where its segments' gradients are to be written.
  float* add(std::span<Index const> starts, Index const* ids, std::byte const* weights,
             float factor) {
    float* const place = arrived_.data() + arrivals_ * width_;
    std::size_t const held = uses_.size();
    uses_.resize(held + static_cast<std::size_t>(starts.back()));
    RowUse* const added = uses_.data() + held;
    for (std::size_t segment = 0; segment + 1 < starts.size(); ++segment, ++arrivals_) {
      for (Index k = starts[segment]; k < starts[segment + 1]; ++k) {
        float weight = 1;
        if (weights != nullptr)
          std::memcpy(&weight, weights + k * Index{sizeof(float)}, sizeof(weight));
        added[k] = {ids[k], static_cast<std::uint32_t>(arrivals_), weight * factor};
      }
    }
    is_indexed_ = false;
    return place;
  }

  /// Sorts the uses by row, which makes `gradient()` right for work on `stream`.
  void index(Group<Place> const& group, std::vector<RowUse>& spare, StreamRef<Place> stream) {
    if (std::exchange(is_indexed_, true)) return;
    sort_by_row(uses_, spare, rows_);
    auto const opens_row = [&](std::size_t k) {
      return k == 0 || uses_[k].row != uses_[k - 1].row;
    };
    Index touched = 0;
    for (std::size_t k = 0; k < uses_.size(); ++k) touched += opens_row(k) ? 1 : 0;
    fit(touched_.host, touched);
    fit(starts_.host, touched + 1);
    fit(ids_.host, std::ssize(uses_));
    fit(weights_.host, std::ssize(uses_));
    for (std::size_t k = 0, next = 0; k < uses_.size(); ++k) {
      if (opens_row(k)) {
        touched_.host[next] = uses_[k].row;
        starts_.host[next++] = static_cast<Index>(k);
      }
      ids_.host[k] = uses_[k].arrival;
      weights_.host[k] = uses_[k].weight;
    }
    starts_.host.back() = std::ssize(uses_);
    for (auto* const array : {&touched_, &starts_, &ids_}) array->upload(group, stream);
    weights_.upload(group, stream);
  }

  [[nodiscard]] RowGradient gradient() const {
    return {{arrived_.data(), DType::float32, width_, width_, starts_.data(), ids_.data(),
             weights_.data(), std::ssize(uses_)},
            touched_.data(),
            uses_.empty() ? 0 : std::ssize(touched_.host)};
  }

  [[nodiscard]] bool empty() const { return uses_.empty(); }

  void clear() {
    uses_.clear();
    arrivals_ = 0;
    is_indexed_ = true;
  }

  /// The bytes that it holds in the placement's memory.
  [[nodiscard]] std::size_t bytes() const {
    return arrived_.bytes() + touched_.bytes() + starts_.bytes() + ids_.bytes() + weights_.bytes() +
           (Place::memory == Memory::device ? 0 : bytes_held(uses_));
  }

 private:
  Index rows_;
  Index width_;
  /// A row for each segment that has arrived, of which there are `arrivals_`.
  Scratch<float, Place> arrived_;
  Index arrivals_ = 0;
  std::vector<RowUse> uses_;
  bool is_indexed_ = true;
  // The uses, as the rows and the `RowSums` of a `RowGradient`.
  Mirror<Index, Place> touched_;
  Mirror<Index, Place> starts_;
  Mirror<Index, Place> ids_;
  Mirror<float, Place> weights_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/gradient_log.ipp>
#endif
