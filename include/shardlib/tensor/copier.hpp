#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/kernels/plane_copy.hpp>
#include <shardlib/tensor/piece.hpp>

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
/// kernel's. Without a kernel, or for pageable memory or float64, it goes through the host, which
/// waits for it.
class Copier {
 public:
  /// A copy through the host takes at most `staging_bytes`.
  Copier(AnyGroup group, std::size_t staging_bytes, PlaneKernel kernel = nullptr)
      : group_{std::move(group)}, staging_bytes_{staging_bytes}, kernel_{kernel} {}

  void copy(Piece const& to, Piece const& from, NativeStream stream, Reuse reuse = Reuse::soon);

  /// Shows the host a piece's row-major elements as `dtype`, in runs of `window` of them. It calls
  /// `consume(Range, void const* values)` for each, and copies only what it cannot show in place.
  /// It waits for the group's stream.
  void read(Piece const& piece, DType dtype, Index window,
            Callback<void(Range, void const*)> consume);

 private:
  void copy_by_engine(PlaneCopy const& plane, NativeStream stream) const;
  /// Brings the source of a tile into the staging memory, and says how it lies there.
  Plane download(PlaneCopy const& tile, NativeStream stream);
  void copy_through_host(PlaneCopy const& plane, Memory to, Memory from, NativeStream stream);

  AnyGroup group_;
  std::size_t staging_bytes_;
  PlaneKernel kernel_;
  std::vector<std::uint64_t> staging_;
  std::vector<std::uint64_t> window_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/copier.ipp>
#endif
