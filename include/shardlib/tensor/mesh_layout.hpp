#pragma once

#include <shardlib/comm/mesh_shape.hpp>
#include <shardlib/core/box.hpp>
#include <shardlib/tensor/shard.hpp>

#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace shardlib {

/// The run of `count` things that one of `places` gets. The runs follow each other, and the first
/// `count % places` of them are one longer than the rest.
[[nodiscard]] constexpr Range even_share(Index count, int place, int places) {
  Index const extra = count % places;
  Index const begin = count / places * place + (place < extra ? place : extra);
  return {begin, begin + count / places + (place < extra ? 1 : 0)};
}

/// One of the tensors that were joined into a fused one, measured along the joined dimension.
struct Segment {
  /// No rank cuts a run of `block_length`, such as the rows of one attention head.
  Segment(Index length, Index block_length = 1) : size{length}, block{block_length} {}

  /// A segment whose groups are never cut, as keys and values are not. Ranks that share a group
  /// each hold all of it. Each gives its own part of the gradient, and the parts are summed.
  static Segment repeated(Index length) {
    Segment segment{length};
    segment.repeats = true;
    return segment;
  }

  Index size;            ///< The sizes of a tensor's segments add up to its extent.
  Index block;           ///< It divides the segment's part of a group.
  bool repeats = false;  ///< See `repeated`.
};

/// Each place along an axis holds an `even_share` of one dimension.
struct Split {
  std::string axis;  ///< Its name in the mesh.
  int dim = 0;       ///< Counted from the outermost.
  /// For a fused tensor. Each segment is shared out by itself, and a rank's shares are joined in
  /// the same order. With none, the dimension is one segment.
  std::vector<Segment> segments{};
  /// Every segment is this many equal groups, and the n-th groups of all segments belong together,
  /// as a key-value head and its query heads do. Ranks get whole groups. If there are more ranks
  /// than groups, they must be a multiple, and neighbours then share out the blocks of one group.
  Index groups = 1;
};

/// Every place along an axis holds the tensor, and finds its whole gradient. That is what a tensor
/// does on any axis that it is not placed on.
struct Replicated {
  std::string axis;  ///< Its name in the mesh.
};

/// Every place along an axis holds the tensor, but finds only an addend of its gradient, as for a
/// norm's weight under sequence parallelism. The library sums them.
struct PartialGradient {
  std::string axis;  ///< Its name in the mesh.
};

/// One stage of a pipeline uses the tensor. Stage s lies at place s mod P of an axis of P ranks, so
/// a rank may have several. A tied tensor is placed at each stage that uses it, and the library
/// sums their gradients.
struct At {
  std::string axis;  ///< Its name in the mesh.
  int stage = 0;     ///< Counted from 0, in the order of the forward pass.
};

/// How a tensor lies along one axis of a mesh.
using AxisLayout = std::variant<Split, Replicated, PartialGradient, At>;

/// The name of the axis that a layout is about.
[[nodiscard]] std::string const& axis_of(AxisLayout const& layout);

/// What the engine on one rank sees of a tensor: some boxes of it, joined into one dense array.
struct LocalTensor {
  /// A rank's share of one segment.
  struct Part {
    Box box;  ///< Where it lies in the whole tensor. It may be empty.
    /// Whether other places of the mesh hold it too, and whether this is the first of them.
    /// @{
    bool has_copies = false;
    bool primary = true;
    /// @}
    /// Whether it is the first among the ranks of its own place in the pipeline.
    bool primary_in_stage = true;
    /// For each axis of the mesh, how many neighbours' gradients add up to the whole one.
    std::vector<int> addends{};
  };

  Shape shape;              ///< Of the dense array.
  int joined_dim = 0;       ///< The dimension along which the parts follow each other.
  std::vector<Part> parts;  ///< One for each segment, in order.
  bool is_held = true;      ///< False if only other ranks' stages use it. It is then empty.

  /// The positions of the whole tensor that a segment's part has along `dim`.
  [[nodiscard]] Range range(int dim, std::size_t segment = 0) const {
    Box const& box = parts.at(segment).box;
    return {box.offsets[dim], box.offsets[dim] + box.sizes[dim]};
  }

  /// The row-major position of an element of the dense array, in the whole tensor of that shape.
  [[nodiscard]] Index global_index(Shape const& whole, Index local) const;
};

namespace detail {

/// What `ModelInfo::cut_into_grains` has said. Without that call, the count is 0.
struct Grains {
  std::string axis{};
  int count = 0;
};

/// The places of a pipeline that hold a tensor, each once, in the order of its stages. A tensor
/// that has no stage is at every place.
std::vector<int> places_holding(std::span<AxisLayout const> layouts, int places);
/// The stages that a tensor is placed at, in rising order.
std::vector<int> stages_of(std::span<AxisLayout const> layouts);
/// Whether a stage is among those, or there are none. It allocates nothing.
bool is_at(std::span<AxisLayout const> layouts, int stage);
/// How a tensor is split along an axis, or null.
Split const* split_along(std::span<AxisLayout const> layouts, std::string_view axis);

/// Throws unless a tensor with this layout can have the same bits at every degree.
void check_grains(TensorInfo const& tensor, AxisLayout const& layout, Grains const& grains);

/// Throws unless `added` suits the tensor and its `earlier` layouts, whatever the mesh.
void check_layout(TensorInfo const& tensor, std::span<AxisLayout const> earlier,
                  AxisLayout const& added);

/// A rank's grains of a tensor. It has one, unless the tensor is split along the grains' axis.
/// @throws UsageError if the layouts cannot work on this mesh.
std::vector<LocalTensor> local_grains(TensorInfo const& tensor, std::span<AxisLayout const> layouts,
                                      Grains const& grains, MeshShape const& mesh, int rank);

/// @throws UsageError unless `grain` is one of the `count` that a rank has of a tensor.
std::size_t checked_grain(TensorInfo const& tensor, Index grain, std::size_t count);

/// All that ranks must agree on, in a line with no end. Checkpoints keep its hash.
std::string describe_layouts(std::span<AxisLayout const> layouts);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/mesh_layout.ipp>
#endif
