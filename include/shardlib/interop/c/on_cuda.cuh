#pragma once

#include <shardlib/comm/connect_cuda.hpp>
#include <shardlib/device/cuda_loops.cuh>
#include <shardlib/interop/c/group_options.hpp>

#include <optional>

// The counterpart of on_cpu.hpp.

namespace shardlib::detail::c {

using Place = Cuda;
using HostPlace = Pinned;

/// The stream of one call. Null is the group's own, but to CUDA and to the frameworks that hand
/// their stream over it is the default stream, so the call takes its place in the order of both.
class CallStream {
 public:
  CallStream(Group<Cuda> const& group, void* stream)
      : stream_{stream == nullptr ? group.stream() : static_cast<cudaStream_t>(stream)} {
    if (stream == nullptr)
      order_after(stream_, Cuda::StreamRef{cudaStreamLegacy}, event_.emplace());
  }
  CallStream(CallStream const&) = delete;
  CallStream& operator=(CallStream const&) = delete;
  ~CallStream() {
    ignoring_errors([&] {
      if (event_) order_after(Cuda::StreamRef{cudaStreamLegacy}, stream_, *event_);
    });
  }

  [[nodiscard]] Cuda::StreamRef get() const { return stream_; }

 private:
  Cuda::StreamRef stream_;
  std::optional<Cuda::Event> event_;
};

inline Group<Cuda> threaded(Group<Cuda> const& group, int /*threads*/) { return group; }

inline void launch_ranks(int ranks, shardlib_group_options const* options,
                         Callback<void(Group<Cuda>&)> body) {
  launch_cuda(ranks, group_options<NcclOptions>(options), body);
}

inline Group<Cuda> connect_ranks(shardlib_group_options const* options) {
  auto own = group_options<NcclOptions>(options);
  if (auto const given = or_zeros(options); given.has_device != 0) own.device = given.device;
  return connect_cuda(own);
}

inline Group<Cuda> borrow_ranks(void* communicator, shardlib_group_options const* options) {
  return borrow_nccl(*static_cast<ncclComm_t*>(communicator), group_options<NcclOptions>(options));
}

inline Group<Cuda> ranks_over(shardlib_transport const& /*transport*/,
                              shardlib_group_options const* /*options*/) {
  throw UsageError(
      "a caller's transport moves only host memory. For GPUs, give your ncclComm_t to "
      "shardlib_group_borrow.");
}

}  // namespace shardlib::detail::c
