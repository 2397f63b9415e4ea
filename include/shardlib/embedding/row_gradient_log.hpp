#pragma once

#include <shardlib/embedding/gradient_index.hpp>

#include <array>
#include <span>
#include <vector>

namespace shardlib {

/// Collects the gradients of one block's rows, for a `RowSource` of your own. Rows may come in any
/// order and more than once, and a row's gradients are summed in the order in which they came.
///
/// No call communicates. On a GPU it works on the group's stream. It cannot move.
template <class Place = Cpu>
class RowGradientLog {
 public:
  /// It takes the rows and the width from the block's box.
  RowGradientLog(Group<Place> const& group, RowShard const& block)
      : group_{group}, box_{block.weights.box}, log_{box_.sizes[0], box_.sizes[1]} {}
  RowGradientLog(RowGradientLog const&) = delete;
  RowGradientLog& operator=(RowGradientLog const&) = delete;

  /// Copies a row of `gradients`, which is in the placement's memory, for each of `ids`. The ids
  /// are rows of the whole table, in host memory. If it throws, nothing is added.
  /// @throws UsageError for an id outside the block, and ShapeError if the sizes do not match.
  void add(std::span<Index const> ids, std::span<float const> gradients) {
    Index const count = std::ssize(ids);
    if (std::ssize(gradients) != count * box_.sizes[1]) {
      throw ShapeError("the gradients of ", count, " ids have ", gradients.size(),
                       " elements. Give ", box_.sizes[1], " for each id.");
    }
    rows_.host.clear();
    for (Index const id : ids) {
      if (id < box_.offsets[0] || id - box_.offsets[0] >= box_.sizes[0]) {
        throw UsageError("id ", id, " is outside this rank's block ", box_,
                         ". Send its gradient to the rank that holds that row.");
      }
      rows_.host.push_back(id - box_.offsets[0]);
    }
    if (count == 0) return;
    Place::require_accessible(gradients.data(), "the gradients of a block's rows");
    StreamRef<Place> const stream = group_.stream();
    log_.expect(group_, count, count, stream);
    detail::RowUses const uses{{nullptr, count, count}, rows_.upload(group_, stream), nullptr};
    Place::copy(log_.add(uses, nullptr, logger_), gradients.data(), gradients.size_bytes(), stream);
    logger_.run(group_, stream);
  }

  /// What has been added, as `row_gradient` must return it. It lasts until `add` or `clear`.
  [[nodiscard]] RowGradient gradient() {
    if (!log_.is_indexed()) index_.build(group_, std::array{&log_}, group_.stream());
    return log_.gradient();
  }

  /// Whether nothing has been added since the last `clear`.
  [[nodiscard]] bool empty() const { return log_.empty(); }

  /// Drops the gradients, and keeps their memory for the next step.
  void clear() { log_.clear(); }

 private:
  Group<Place> group_;
  Box box_;
  detail::GradientLog<Place> log_;
  detail::GradientIndex<Place> index_;
  /// The rows of the last `add`, counted from the block's first.
  detail::Mirror<Index, Place> rows_;
  detail::UseLogger<Place> logger_;
};

}  // namespace shardlib
