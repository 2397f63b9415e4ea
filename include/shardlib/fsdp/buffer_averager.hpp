#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/core/pack.hpp>
#include <shardlib/kernels/scale.hpp>

namespace shardlib::detail {

/// What each rank adds up, element by element: its values, and the values that it started the step
/// with and their squares. The last number counts the ranks that had data.
struct BufferSums {
  static Index size(Index count) { return 3 * count + 1; }

  double* data;
  Index count;

  [[nodiscard]] SHARDLIB_HOST_DEVICE double& value(Index i) const { return data[i]; }
  [[nodiscard]] SHARDLIB_HOST_DEVICE double& start(Index i) const { return data[count + i]; }
  [[nodiscard]] SHARDLIB_HOST_DEVICE double& square(Index i) const { return data[2 * count + i]; }
  [[nodiscard]] SHARDLIB_HOST_DEVICE double& ranks() const { return data[3 * count]; }
};

/// Writes this rank's terms of the sums, which are zeros if it had no data.
struct OfferBuffers {
  FloatArray values;
  float const* start;
  float const* had_data;
  BufferSums sums;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    bool const counts = *had_data != 0;
    sums.value(i) = counts ? ScalarPack::load(values, i).sum() : 0;
    sums.start(i) = counts ? start[i] : 0;
    sums.square(i) = sums.start(i) * sums.start(i);
    if (i == 0) sums.ranks() = counts ? 1 : 0;
  }
};

/// Makes the values that this rank started the step with those that a skip goes back to, unless
/// they have overflowed. It serves when there is no sum to compare them with.
struct KeepStart {
  FloatArray start;
  float* before;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    if (float const value = ScalarPack::load(start, i).sum(); is_finite(value)) before[i] = value;
  }
};

/// Writes each element's mean. The sums are in float64, so a value that all ranks share stays as it
/// is. A starting value that they all share was written between steps, so a skip goes back to it.
struct WriteMean {
  BufferSums sums;
  FloatArray values;
  FloatArray start;
  float* before;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    double const ranks = sums.ranks();
    if (ranks == 0) return KeepStart{start, before}(i);
    ScalarPack{static_cast<float>(sums.value(i) / ranks)}.store(values, i);
    double const square = sums.start(i) * sums.start(i);
    if (is_finite(square) && sums.square(i) * ranks - square <= 1e-15 * ranks * square)
      before[i] = static_cast<float>(sums.start(i) / ranks);
  }
};

/// Puts the earlier values back if the step is skipped.
struct UndoBuffers {
  bool const* is_skipped;
  float const* before;
  FloatArray values;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    if (*is_skipped) ScalarPack{before[i]}.store(values, i);
  }
};

/// What a `BufferAverager` allocates for buffers with this many elements.
inline std::size_t averager_bytes(Index count) {
  if (count == 0) return 0;
  return bytes_of(BufferSums::size(count), DType::float64) + bytes_of(2 * count, DType::float32);
}

/// Averages buffers over the ranks that had data, and puts them back if the step is skipped.
template <class Place>
class BufferAverager {
 public:
  /// Collective.
  BufferAverager(Group<Place> const& world, FloatArray values, Index count)
      : world_{world}, values_{values}, count_{count} {
    if (count == 0) return;
    sums_ = world.template allocate<double>(BufferSums::size(count));
    before_ = local_buffer<float>(world, count);
    start_ = local_buffer<float>(world, count);
  }

  /// Keeps the values for a skip to go back to. Call it between steps, when all ranks have the
  /// same.
  void settle(StreamRef<Place> stream) {
    copy_to(before_, stream);
    has_start_ = has_averaged_ = false;
  }

  [[nodiscard]] bool lacks_start() const { return count_ > 0 && !has_start_; }
  /// Keeps the values that this rank starts a step with. Call it before the step's first pass.
  void take_start(StreamRef<Place> stream) {
    copy_to(start_, stream);
    has_start_ = true;
  }

  /// Collective. `had_data` points at 1 if this rank has had data, and else at 0.
  void average(float const* had_data, StreamRef<Place> stream) {
    if (count_ == 0) return;
    BufferSums const sums{sums_.data(), count_};
    shardlib::for_each(
        stream, count_,
        OfferBuffers{values_, (has_start_ ? start_ : before_).data(), had_data, sums});
    world_.all_reduce(sums_, sums_, {.label = "the buffers"}, stream);
    shardlib::for_each(
        stream, count_,
        WriteMean{sums, values_, has_start_ ? FloatArray{start_.data()} : values_, before_.data()});
    has_averaged_ = true;
  }

  /// `is_skipped` is in the placement's memory, so the host need not know it.
  void undo(bool const* is_skipped, StreamRef<Place> stream) {
    if (count_ == 0) return;
    if (has_start_ && !has_averaged_)
      shardlib::for_each(stream, count_, KeepStart{{start_.data()}, before_.data()});
    shardlib::for_each(stream, count_, UndoBuffers{is_skipped, before_.data(), values_});
  }

 private:
  void copy_to(Buffer<float, Place> const& copy, StreamRef<Place> stream) const {
    if (count_ > 0) Loops<Place>::for_each_pack(stream, count_, Convert{values_, {copy.data()}});
  }

  Group<Place> world_;
  FloatArray values_;
  Index count_;
  Buffer<double, Place> sums_;
  Buffer<float, Place> before_;
  Buffer<float, Place> start_;
  bool has_averaged_ = false;
  bool has_start_ = false;
};

}  // namespace shardlib::detail
