#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/kernels/plane_copy.hpp>
#include <shardlib/tensor/host_buffers.hpp>
#include <shardlib/tensor/piece.hpp>

#include <algorithm>
#include <span>
#include <vector>

// Copies the elements that two pieces on one rank have in common, whatever their strides, and
// converts them. The dtypes must satisfy `can_cast`, and the memory must be disjoint or the same.

namespace shardlib::detail {

/// Whether what a copy writes is soon read again. If not, it need not pass through the cache.
enum class Reuse : std::uint8_t { soon, late };

/// Copies between pieces in host memory, on the calling thread.
void copy_on_host(Piece const& to, Piece const& from, Reuse reuse = Reuse::soon);

/// Queues a `PlaneCopy` on a GPU. Only a file that nvcc compiles can make one.
using PlaneKernel = void (*)(PlaneCopy const&, NativeStream);

/// Copies between pieces in any memory that a group can reach, in the order of a stream.
///
/// On GPUs, a copy that neither converts nor transposes is the copy engine's. Any other is the
/// kernel's. Without a kernel, or for pageable memory or float64, it streams through two pinned
/// buffers, and the host waits for it.
class Copier {
 public:
  /// A copy through the host takes at most `staging_bytes`.
  Copier(AnyGroup const& group, std::size_t staging_bytes, PlaneKernel kernel = nullptr)
      : group_{group},
        buffer_bytes_{group.memory() == Memory::device
                          ? std::min(staging_bytes / 2, std::size_t{most_pinned_bytes})
                          : staging_bytes},
        kernel_{kernel},
        tile_buffers_{group, buffer_bytes_},
        windows_{group, buffer_bytes_} {}

  /// Pageable memory has been read or written by the time this returns.
  void copy(Piece const& to, Piece const& from, NativeStream stream, Reuse reuse = Reuse::soon);

  /// The size of window with which `read` takes no more than `staging_bytes`.
  [[nodiscard]] std::size_t window_bytes() const { return buffer_bytes_; }

  /// Shows the host the row-major elements of a box, which the pieces make up, as `dtype` and in
  /// runs of `window` of them. It calls `consume(Range, void const* values)` for each, while a GPU
  /// copies the next. It copies only what it cannot show in place, and waits for the group's
  /// stream.
  void read(Box const& box, std::span<Piece const> pieces, DType dtype, Index window,
            Callback<void(Range, void const*)> consume);

 private:
  /// A copy of this size takes far longer than its call, and most tensors have several.
  static constexpr std::size_t most_pinned_bytes = 4 << 20;

  /// A tile of a copy through the host, and the part of that copy which the host makes.
  struct Tile {
    PlaneCopy whole;
    PlaneCopy on_host = whole;
  };

  /// A user's array comes as the host's, but may be a GPU's.
  [[nodiscard]] Piece located(Piece piece) const;
  void copy_on_gpu(Piece const& to, Piece const& from, NativeStream stream, Reuse reuse);
  void copy_by_engine(PlaneCopy const& plane, NativeStream stream) const;
  /// Queues a copy of a tile's source into a buffer, and says how it will lie there.
  Plane download(PlaneCopy const& tile, void* buffer, NativeStream stream) const;
  void copy_tiles_through_host(Memory to, Memory from, NativeStream stream);

  AnyGroup group_;
  std::size_t buffer_bytes_;
  PlaneKernel kernel_;
  std::vector<Tile> tiles_;
  HostBuffers tile_buffers_;
  /// The group's stream may still be copying the last tile.
  bool is_uploading_ = false;
  HostBuffers windows_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/copier.ipp>
#endif
