#pragma once

#include <shardlib/checkpoint/entries.hpp>
#include <shardlib/core/random.hpp>

#include <optional>
#include <span>
#include <vector>

namespace shardlib {

class Training;

/// What becomes of the samples at the end of an epoch that do not fill a step.
enum class Remainder : std::uint8_t {
  /// The last samples make a shorter step.
  keep,
  /// The last samples are left out.
  drop,
  /// The next epoch's first samples fill the step.
  run_on,
};

/// How a `Sampler` orders and cuts the data. Every rank gives the same.
struct SamplerOptions {
  /// Samples in one pass of one rank.
  Index micro_batch = 1;
  /// Take the samples in a new order each epoch. Data of unknown length is never shuffled.
  bool shuffle = true;
  /// With the epoch, it keys the shuffle.
  std::uint64_t seed = 0;
  /// Under `drop`, a step may not be larger than the data set.
  Remainder remainder = Remainder::keep;
  /// Load the position of a sampler that had another length or order. Some samples then come twice
  /// in that epoch, and others not at all.
  bool accepts_other_order = false;
};

/// Deals a data set out to ranks. The order depends only on the seed and the epoch, and a step's
/// micro-batch m goes to rank m mod W in round m / W. So with the same samples in a step, any
/// number of ranks makes the same micro-batches. Nothing is padded: a rank that is left out idles.
///
/// It keeps no table and never communicates.
class Sampler {
 public:
  /// Without `samples`, the length is unknown: it counts up from 0, unshuffled, until `next_epoch`.
  explicit Sampler(std::optional<Index> samples, SamplerOptions const& options = {});

  /// The options that it was made with.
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
  [[nodiscard]] std::optional<Index> steps_until(Index epoch, Index global_batch) const;

  /// Takes the next `global_batch` samples, and returns the rounds that `ranks` need for them. The
  /// epoch moves on if they were its last.
  Index begin_step(Index global_batch, int ranks);

  /// The samples of a rank's micro-batch in a round of that step, until the next call. The last one
  /// may be short, and that of a rank which has to idle is empty.
  std::span<Index const> batch(Index round, int rank);

  /// Leaves the rest of this epoch out.
  void next_epoch();

  /// The sample at a place in an epoch's order. It does not move the sampler.
  /// @throws UsageError if a shuffled epoch has no such place.
  [[nodiscard]] Index sample_at(Index epoch, Index place) const;

  /// For checkpoints. It is the same on every rank, so any number can resume from it.
  State state();

 private:
  friend class Training;

  struct Step {
    Index epoch = 0;
    /// Counted from that epoch's start.
    Range places;
    int ranks = 1;
  };

  [[nodiscard]] std::string describe_order() const;
  void require_step(Index global_batch) const;
  void end_epoch_if_spent(Index global_batch);

  Index length_;
  bool is_counted_;
  SamplerOptions options_;
  Index epoch_ = 0;
  Index position_ = 0;
  Step step_;
  std::vector<Index> batch_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/sampler.ipp>
#endif
