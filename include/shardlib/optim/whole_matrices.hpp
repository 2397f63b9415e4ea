#pragma once

#include <shardlib/tensor/mover.hpp>

#include <memory>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Throws unless each tensor is a matrix.
void require_matrices(std::string_view rule, std::span<Shard const> shards);

/// Makes each of some sharded fp32 matrices whole on one rank, and sends the result back.
///
/// They go in rounds of one for each rank, the costliest first, so the ranks of a round have about
/// as much to do. A rank needs room for one.
class WholeMatrices {
 public:
  /// Collective. The shards are those of a source, so every rank lists every matrix.
  WholeMatrices(AnyGroup const& group, std::span<Shard const> shards);

  [[nodiscard]] std::size_t rounds() const { return rounds_.size(); }
  /// The shape of the matrix that this rank has in a round, which is empty if it has none.
  [[nodiscard]] Shape const& own_shape(std::size_t round) const { return rounds_[round].own_shape; }
  /// Where that matrix is, between the two calls below.
  [[nodiscard]] float* whole() const { return static_cast<float*>(whole_.get()); }

  /// Collective. They move a round's matrices from the shards, and back to every replica.
  /// @{
  void collect(std::size_t round, NativeStream stream);
  void give_back(std::size_t round, NativeStream stream);
  /// @}

 private:
  struct Round {
    Shape own_shape{0, 0};
    std::vector<LaidOutTensor> sharded{};
    std::vector<LaidOutTensor> whole{};
    TransferPlan inward{};
    TransferPlan outward{};
  };

  Mover mover_;
  std::vector<Round> rounds_;
  Allocation whole_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/whole_matrices.ipp>
#endif
