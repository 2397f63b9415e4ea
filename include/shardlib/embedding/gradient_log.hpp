#pragma once

#include <shardlib/tensor/launches.hpp>
#include <shardlib/tensor/row_source.hpp>
#include <shardlib/tensor/segment_sorter.hpp>

namespace shardlib::detail {

/// Segments of a block's rows. Each row gets its weight times its segment's gradient.
struct RowUses {
  Ragged segments;
  Index const* rows;
  /// One for each row, or null for ones.
  float const* weights;
};

/// One use of a row: it gets `weight` times a row of the gradients that have arrived.
struct alignas(8) LoggedUse {
  Position arrival;
  float weight;
};

/// Appends uses to a log. Those of a micro-batch that weighs nothing get a row past the last.
struct LogUses {
  struct Segment {
    Index first;
    Index length;
    Position arrival;
    float factor;
  };

  RowUses given;
  /// Null for 1.
  float const* factor;
  Index first_arrival;
  Index row_count;
  Index* rows;
  LoggedUse* uses;

  [[nodiscard]] SHARDLIB_INLINE Segment part(Index segment) const {
    Range const range = given.segments.range(segment);
    return {range.begin, range.size(), static_cast<Position>(first_arrival + segment),
            factor == nullptr ? 1 : *factor};
  }

  SHARDLIB_INLINE void operator()(Segment const& segment, Index i) const {
    Index const k = segment.first + i;
    rows[k] = segment.factor == 0 ? row_count : given.rows[k];
    uses[k] = {segment.arrival, given.weights == nullptr
                                    ? segment.factor
                                    : ieee::multiply(given.weights[k], segment.factor)};
  }
};

template <class Place>
using UseLogger = Launches<RaggedThread<LogUses>, Place>;

template <class Place>
class GradientIndex;

/// The gradient of one block of a table, as it has arrived since the last step: the gradients of
/// the answers that the block gave, and which of its rows made each. Its size follows the ids.
template <class Place>
class GradientLog {
 public:
  GradientLog(Index rows, Index width) : row_count_{rows}, width_{width} {}

  /// Makes room for so many more segments and ids, once for all the `add`s of a pass.
  void expect(Group<Place> const& group, Index arrivals, Index uses, StreamRef<Place> stream) {
    if (arrivals_ + arrivals > most_sorted)
      throw UsageError("a table has had over 2^32 gradients since its last step. Step more often.");
    arrived_.reserve(group, (arrivals_ + arrivals) * width_, stream, arrivals_ * width_);
    rows_.reserve(group, use_count_ + uses, stream, use_count_);
    uses_.reserve(group, use_count_ + uses, stream, use_count_);
  }

  /// Has `logger` note some uses, and returns where their segments' gradients are to be written.
  float* add(RowUses const& uses, float const* factor, UseLogger<Place>& logger) {
    logger.add({uses.segments,
                {uses, factor, arrivals_, row_count_, rows_.data() + use_count_,
                 uses_.data() + use_count_}},
               uses.segments.size);
    use_count_ += uses.segments.size;
    is_indexed_ = false;
    return arrived_.data() + std::exchange(arrivals_, arrivals_ + uses.segments.count) * width_;
  }

  /// It is right while the log `is_indexed`.
  [[nodiscard]] RowGradient gradient() const {
    RowGradient made = indexed_;
    made.sums.source = arrived_.data();
    made.sums.width = made.sums.pitch = width_;
    return made;
  }

  [[nodiscard]] bool is_indexed() const { return is_indexed_; }
  [[nodiscard]] bool empty() const { return use_count_ == 0; }

  void clear() {
    use_count_ = arrivals_ = 0;
    forget_index();
  }

  /// The bytes that it holds in the placement's memory.
  [[nodiscard]] std::size_t bytes() const {
    return arrived_.bytes() + rows_.bytes() + uses_.bytes();
  }

 private:
  friend class GradientIndex<Place>;

  void forget_index() {
    indexed_ = no_gradient;
    is_indexed_ = empty();
  }

  static constexpr RowGradient no_gradient{
      {nullptr, DType::float32, 0, 0, nullptr, nullptr, nullptr, 0}, nullptr, 0};

  Index row_count_;
  Index width_;
  /// A row for each segment that has arrived, of which there are `arrivals_`.
  Scratch<float, Place> arrived_;
  Index arrivals_ = 0;
  /// These two have `use_count_` elements.
  Scratch<Index, Place> rows_;
  Scratch<LoggedUse, Place> uses_;
  Index use_count_ = 0;
  RowGradient indexed_ = no_gradient;
  bool is_indexed_ = true;
};

}  // namespace shardlib::detail
