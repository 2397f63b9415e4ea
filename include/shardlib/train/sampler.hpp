#pragma once

#include <shardlib/checkpoint/entries.hpp>
#include <shardlib/core/random.hpp>

#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace shardlib {
namespace detail {

/// Where a random permutation of [0, size) sends `index`. It needs no table: a Feistel network
/// permutes a power of four, and is applied until the result is in range.
inline Index permute(RandomKey key, Index size, Index index) {
  constexpr int rounds = 8;
  auto const half_bits = (std::bit_width(static_cast<std::uint64_t>(size)) + 1) / 2;
  Index const mask = (Index{1} << half_bits) - 1;
  do {
    Index left = index >> half_bits;
    Index right = index & mask;
    for (int round = 0; round < rounds; ++round) {
      auto const noise = static_cast<Index>(key.bits(right * rounds + round) & mask);
      left = std::exchange(right, left ^ noise);
    }
    index = left << half_bits | right;
  } while (index >= size);
  return index;
}

}  // namespace detail

/// What becomes of the samples at the end of an epoch that do not fill a step.
enum class Remainder : std::uint8_t {
  /// They make a shorter step.
  keep,
  /// They are left out.
  drop,
  /// The next epoch's first samples fill the step.
  run_on,
};

/// How a `Sampler` orders and cuts the data. Every rank gives the same.
struct SamplerOptions {
  /// Samples in one pass of one rank.
  Index micro_batch = 1;
  /// In a new order each epoch. Data of unknown length is never shuffled.
  bool shuffle = true;
  /// With the epoch, it keys the shuffle.
  std::uint64_t seed = 0;
  /// Under `drop`, a step may not be larger than the data set.
  Remainder remainder = Remainder::keep;
};

/// Deals a data set out to ranks. The order depends only on the seed and the epoch, and a step's
/// micro-batch m goes to rank m mod W in round m / W. So with the same samples in a step, any
/// number of ranks makes the same micro-batches. Nothing is padded: a rank that is left out idles.
///
/// It keeps no table and never communicates.
class Sampler {
 public:
  /// Without `samples`, the length is unknown: it counts up from 0, unshuffled, until `next_epoch`.
  explicit Sampler(std::optional<Index> samples, SamplerOptions const& options = {})
      : length_{samples.value_or(Shape::max_elements)},
        is_counted_{samples.has_value()},
        options_{options} {
    if (length_ < 1 || length_ > Shape::max_elements || options.micro_batch < 1) {
      throw UsageError("cannot deal ", length_, " samples in micro-batches of ",
                       options.micro_batch, ". Use 1 or more of each.");
    }
  }

  /// As it was made with.
  [[nodiscard]] SamplerOptions const& options() const { return options_; }
  /// The length of an epoch, if that is known.
  [[nodiscard]] std::optional<Index> samples() const {
    return is_counted_ ? std::optional{length_} : std::nullopt;
  }

  /// Where the next step starts: the epoch, from 0, and the samples of it that have been taken.
  /// @{
  [[nodiscard]] Index epoch() const { return epoch_; }
  [[nodiscard]] Index position() const { return position_; }
  /// @}

  /// How many steps of `global_batch` samples lie between here and the start of an epoch, if the
  /// length is known.
  [[nodiscard]] std::optional<Index> steps_until(Index epoch, Index global_batch) const {
    require_step(global_batch);
    if (!is_counted_) return std::nullopt;
    if (epoch <= epoch_) return 0;
    Index const later = std::min(epoch - epoch_ - 1, Shape::max_elements / length_);
    Index const left = std::max<Index>(length_ - position_, 0);
    auto const steps = [&](Index samples) {
      return options_.remainder == Remainder::drop ? samples / global_batch
                                                   : detail::ceil_div(samples, global_batch);
    };
    if (options_.remainder == Remainder::run_on) return steps(left + later * length_);
    return steps(left) + later * steps(length_);
  }

  /// Takes the next `global_batch` samples, and returns the rounds that `ranks` need for them. The
  /// epoch moves on if they were its last.
  Index begin_step(Index global_batch, int ranks) {
    require_step(global_batch);
    if (ranks < 1) throw UsageError("cannot deal samples to ", ranks, " ranks. Use 1 or more.");
    if (epoch_ < 0 || position_ < 0)
      throw UsageError("the sampler's state is negative. Load a sound one.");
    end_epoch_if_spent(global_batch);
    Index const end = position_ + global_batch;
    step_ = {epoch_,
             {position_, options_.remainder == Remainder::run_on ? end : std::min(end, length_)},
             ranks};
    position_ = step_.places.end;
    end_epoch_if_spent(global_batch);
    return detail::ceil_div<Index>(detail::ceil_div(step_.places.size(), options_.micro_batch),
                                   ranks);
  }

  /// The samples of a rank's micro-batch in a round of that step, until the next call. The last one
  /// may be short, and that of a rank which has to idle is empty.
  std::span<Index const> batch(Index round, int rank) {
    detail::require_rank("the rank of a batch", rank, step_.ranks);
    Index const number = round * step_.ranks + rank;
    Range const own = detail::chunk(step_.places.size(), options_.micro_batch, number);
    batch_.clear();
    for (Index place = step_.places.begin + own.begin; std::ssize(batch_) < own.size(); ++place) {
      batch_.push_back(sample_at(step_.epoch + place / length_, place % length_));
    }
    return batch_;
  }

  /// Leaves the rest of this epoch out.
  void next_epoch() {
    ++epoch_;
    position_ = 0;
  }

  /// The sample at a place in an epoch's order. It does not move the sampler.
  /// @throws UsageError if a shuffled epoch has no such place.
  [[nodiscard]] Index sample_at(Index epoch, Index place) const {
    if (!options_.shuffle || !is_counted_) return place;
    if (place < 0 || place >= length_) {
      throw UsageError("an epoch of ", length_, " samples has no place ", place,
                       ". Use one below that.");
    }
    return detail::permute(RandomKey{options_.seed, "shuffle"}.fork(epoch), length_, place);
  }

  /// For checkpoints. It is the same on every rank, so any number can resume from it.
  State state() { return {value("sampler.epoch", epoch_), value("sampler.position", position_)}; }

 private:
  struct Step {
    Index epoch = 0;
    /// Counted from that epoch's start.
    Range places;
    int ranks = 1;
  };

  void require_step(Index global_batch) const {
    Index const most = options_.remainder == Remainder::drop ? length_ : Shape::max_elements;
    if (global_batch >= 1 && global_batch <= most) return;
    throw UsageError("a step cannot take ", global_batch, " samples. Use 1 to ", most, '.');
  }

  void end_epoch_if_spent(Index global_batch) {
    if (options_.remainder == Remainder::run_on) {
      epoch_ += position_ / length_;
      position_ %= length_;
    } else if (length_ - position_ < (options_.remainder == Remainder::drop ? global_batch : 1)) {
      next_epoch();
    }
  }

  Index length_;
  bool is_counted_;
  SamplerOptions options_;
  Index epoch_ = 0;
  Index position_ = 0;
  Step step_;
  std::vector<Index> batch_;
};

}  // namespace shardlib
