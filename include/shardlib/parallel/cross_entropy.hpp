#pragma once

#include <shardlib/kernels/cross_entropy.hpp>
#include <shardlib/parallel/vocabulary.hpp>
#include <shardlib/parallel/workspace.hpp>

#include <cstddef>
#include <optional>
#include <span>

namespace shardlib {

/// For a `SplitCrossEntropy`.
struct CrossEntropyOptions {
  /// The elements from one token's logits to the next's on this rank, or 0 for dense rows.
  Index pitch = 0;
  /// A token with this target has no loss and no gradient, and is not counted in the mean.
  Index ignored = -100;
};

/// Where `SplitCrossEntropy::forward` writes, in the placement's memory. Any may be left out.
struct CrossEntropyResults {
  float* mean = nullptr;      ///< Over the tokens that are not ignored, or 0 if all are.
  std::span<float> losses{};  ///< One for each token.
  /// The sum of the losses. Where it is given, `backward` finds its gradient, and not the mean's.
  float* sum = nullptr;
};

/// For `SplitCrossEntropy::backward`, in the placement's memory.
struct LogitGradientOptions {
  float const* scale = nullptr;  ///< A factor, such as a `LossScaler`'s, or null for 1.
  /// The gradient of each token's loss. With none, it is that of their mean or their sum.
  std::span<float const> loss_gradients{};
};

namespace detail {

/// The byte at which each array starts in a cross-entropy's scratch. The totals come first.
struct CrossEntropyScratch {
  CrossEntropyScratch(SplitVocabulary const& vocabulary, int ranks) {
    LargestShare const largest{vocabulary, ranks};
    std::size_t const summaries = buffer_bytes<TokenSummary>(vocabulary.max_tokens);
    of_ranks = joined + summaries;
    of_tiles = of_ranks + summaries * static_cast<std::size_t>(ranks) * largest.grains;
    end = of_tiles + buffer_bytes<Exponentials>(vocabulary.max_tokens * largest.tiles_per_grain());
  }

  std::size_t joined = (AverageLosses::threads + 1) * sizeof(AverageLosses::Total);
  std::size_t of_ranks;
  std::size_t of_tiles;
  std::size_t end;
};

/// What a backward must match.
struct CrossEntropyForward {
  Index tokens;
  GrainArguments logits;
  bool is_sum;
};

}  // namespace detail

/// The memory that a `SplitCrossEntropy` takes on each of `ranks`.
[[nodiscard]] inline std::size_t cross_entropy_bytes(SplitVocabulary const& vocabulary, int ranks) {
  return detail::CrossEntropyScratch{vocabulary, ranks}.end;
}

/// The cross-entropy of logits whose columns are split over the ranks of one axis. The logits never
/// travel: ranks exchange 16 bytes for each token and grain, once, and all get the same bits.
///
/// All arrays are in the placement's memory. The calls are ordered on their stream, and do not
/// allocate. It remembers one forward, so make one for each micro-batch that awaits its backward.
/// Move-only, and for one thread at a time.
template <class Place = Cpu>
class SplitCrossEntropy {
 public:
  /// Collective. The host waits.
  SplitCrossEntropy(Group<Place> const& group, SplitVocabulary const& vocabulary,
                    CrossEntropyOptions const& options = {});

  /// Collective. `logits` has a row of this rank's columns for each target, in an array for each
  /// grain. Every rank gives the same targets, of 32 or 64 bits.
  ///
  /// On CPUs every rank throws if a target is outside the vocabulary, or differs between ranks. On
  /// a GPU that token's loss and gradient are NaN, so that the step is skipped.
  template <ElementsByGrain Logits, Elements Targets>
  void forward(Logits const& logits, Targets const& targets, CrossEntropyResults const& results,
               StreamRef<Place> stream = {}) {
    find_losses(
        detail::floats_by_grain<Place>(logits, vocabulary_.grains(), "a cross-entropy's logits"),
        detail::integers<Place>(targets, "a cross-entropy's targets"), results, stream);
  }

  /// Not collective. Writes the gradient of the last forward's logits, which are given again. It
  /// has their pitch, with zeros in the padding. It is the same array, or one of any training dtype
  /// that lies apart.
  template <ElementsByGrain Logits, WritableElementsByGrain Gradient>
  void backward(Logits const& logits, Gradient&& gradient, LogitGradientOptions const& options = {},
                StreamRef<Place> stream = {}) {
    find_gradient(
        detail::floats_by_grain<Place>(logits, vocabulary_.grains(), "a cross-entropy's logits"),
        detail::floats_by_grain<Place>(gradient, vocabulary_.grains(),
                                       "the gradient of the logits"),
        options, stream);
  }

  /// As `cross_entropy_bytes` says.
  [[nodiscard]] std::size_t bytes() const { return scratch_.bytes(); }

 private:
  static constexpr bool on_gpu = Place::memory == Memory::device;

  void find_losses(detail::GrainArguments const& logits, detail::Argument const& targets,
                   CrossEntropyResults const& results, StreamRef<Place> stream);
  void find_gradient(detail::GrainArguments const& logits, detail::GrainArguments const& gradient,
                     LogitGradientOptions const& options, StreamRef<Place> stream);
  void check(detail::GrainArguments const& logits, detail::Argument const& targets,
             CrossEntropyResults const& results) const;
  void check_backward(detail::GrainArguments const& logits, detail::GrainArguments const& gradient,
                      LogitGradientOptions const& options) const;
  void require_sound(detail::TokenSummary const* joined, detail::Argument const& targets) const;

  Group<Place> group_;
  detail::AgreedVocabulary vocabulary_;
  Index pitch_;
  Index ignored_;
  detail::CrossEntropyScratch starts_;
  detail::Workspace<Place> scratch_;
  std::optional<detail::CrossEntropyForward> last_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/cross_entropy.ipp>
#endif
