#pragma once

#include <shardlib/comm/arguments.hpp>
#include <shardlib/parallel/layout.hpp>

#include <array>
#include <cstddef>
#include <string_view>

namespace shardlib {

/// One change of an activation's layout. Every rank gives the same.
struct Redistribution {
  Shape shape;            ///< Of the whole activation, and not of this rank's part.
  ActivationLayout from;  ///< The input's layout.
  ActivationLayout to;    ///< The output's layout.
  /// From `layout::partial`: add to what the output holds, instead of overwriting it.
  bool accumulate = false;
};

/// The scratch that a `Redistributor` needs for a move on each of `ranks`. It needs none between
/// partial, replicated and an even split of the outermost dimension, or on one rank. With
/// `grains`, a sum over several ranks needs about two activations, and more rows never need less.
/// @throws ShapeError if the shape lacks a dimension that is split.
[[nodiscard]] std::size_t scratch_bytes(Redistribution const& move, int ranks, DType input,
                                        DType output, int grains = 0);

namespace detail {

/// Throws unless the arrays suit the move on this rank.
void check_redistribution(Redistribution const& move, GrainArguments const& inputs,
                          Argument const& out, int rank, int ranks, int grains);

/// How a sum of grains is shared out among the ranks that finish it.
Cut cut_of_sum(Redistribution const& move, int grains);

/// The scratch of a move holds what is sent, and after it what is received.
struct StagedBytes {
  std::size_t sent = 0;
  std::size_t received = 0;
};

StagedBytes staged_bytes(Redistribution const& move, int ranks, DType input, DType output,
                         int grains);

/// Names a move in traces and errors, without allocating. Ranks compare it, and only a label's end
/// is kept, so it ends with a hash of all that they must agree on.
class MoveLabel {
 public:
  MoveLabel(Redistribution const& move, DType input, DType output, int grains = 0);

  [[nodiscard]] std::string_view text() const { return {text_.data(), size_}; }

 private:
  void add(std::string_view words);
  void add(Index number, int base = 10);
  void add(ActivationLayout layout);

  std::array<char, 256> text_{};
  std::size_t size_ = 0;
};

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/redistribution.ipp>
#endif
