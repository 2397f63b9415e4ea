#pragma once

#include <shardlib/comm/host_channel.hpp>
#include <shardlib/core/box_index.hpp>
#include <shardlib/tensor/piece.hpp>

#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Which ranks hold which boxes of a tensor. Tensors that are cut alike share one, so a plan costs
/// as much for a hundred equal layers as for one.
class Layout {
 public:
  /// One piece of one rank.
  struct Entry {
    Box box;
    int rank;
    bool primary = true;
    bool may_differ = false;
  };

  struct Holder {
    int rank;
    /// The position of the piece among that rank's pieces of the tensor.
    std::uint32_t piece;
  };

  /// A box, and all who hold just that box.
  struct Cell {
    Box box;
    /// They are in the order of their ranks.
    std::vector<Holder> holders;
    /// How many of them are primary. In a tensor that is read, that is one.
    int primaries = 0;
    /// If the holders' values may differ, the primary one, which alone is read.
    std::optional<Holder> only_source{};
  };

  /// @pre The entries are in the order of the ranks, and within a rank in that of its pieces.
  explicit Layout(std::span<Entry const> entries);

  /// The layout of boxes that one rank holds, in this order.
  static std::shared_ptr<Layout const> on_one_rank(std::span<Box const> boxes, int rank);

  /// No cell is empty.
  [[nodiscard]] std::span<Cell const> cells() const { return cells_; }
  /// The positions of the cells that share an element with `box`, in rising order.
  [[nodiscard]] std::vector<std::size_t> meeting(Box const& box) const {
    return index_.meeting(box);
  }
  /// The same for the cells that a rank holds, each once.
  [[nodiscard]] std::vector<std::size_t> held_by(int rank) const;

 private:
  std::vector<Cell> cells_;
  /// Each rank with each of its cells, sorted.
  std::vector<std::pair<int, std::size_t>> by_rank_;
  BoxIndex index_;
};

/// One end of a tensor's move: this rank's pieces, and where everyone's are.
struct LaidOutTensor : HeldTensor {
  std::shared_ptr<Layout const> layout{};
};

/// Collective, with the same tensors on every rank. Gives each tensor its layout. A tensor that is
/// cut like the same one of the layer before costs one bit a rank, and the rest send their boxes.
std::vector<LaidOutTensor> exchange_layouts(HostChannel const& host,
                                            std::vector<HeldTensor> tensors);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/layout.ipp>
#endif
