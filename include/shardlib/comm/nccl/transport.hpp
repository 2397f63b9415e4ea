#pragma once

#include <shardlib/comm/nccl/communicator.hpp>
#include <shardlib/device/buffer.hpp>

#include <nccl.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace shardlib::detail {

/// NCCL has no 16-bit integers, and its sum of two `true`s would be 2.
std::optional<ncclDataType_t> nccl_type(DType dtype);

/// The transport for GPUs.
class NcclTransport final : public Transport, private NativeReductions {
 public:
  NcclTransport(std::shared_ptr<NcclCommunicator> communicator, int rank, int ranks);
  SHARDLIB_BODY void barrier(Call const& call, NativeStream stream) override;
  SHARDLIB_BODY void all_gather(Call const& call, Outgoing in, void* out,
                                NativeStream stream) override;
  SHARDLIB_BODY void broadcast(Call const& call, Incoming data, NativeStream stream) override;
  SHARDLIB_BODY void all_to_all(Call const& call, std::span<Outgoing const> sends,
                                std::span<Incoming const> receives, NativeStream stream) override;
  SHARDLIB_BODY void send(Call const& call, Outgoing data, NativeStream stream) override;
  SHARDLIB_BODY void receive(Call const& call, Incoming data, NativeStream stream) override;
  SHARDLIB_BODY void host_all_gather(Call const& call, Outgoing in, void* out) override;
  SHARDLIB_BODY void host_broadcast(Call const& call, Incoming data) override;
  SHARDLIB_BODY void synchronize(NativeStream stream) override;
  SHARDLIB_BODY Allocation allocate(Call const& call) override;
  SHARDLIB_BODY Allocation allocate_symmetric(Call const& call) override;
  SHARDLIB_BODY void require_memory(std::string_view what, std::uint64_t bytes) override;
  SHARDLIB_BODY std::shared_ptr<Transport> split(std::span<int const> members) override;

  NativeReductions* native_reductions() override { return this; }

 private:
  /// `ncclMemAlloc` rounds up to pages of this size.
  static constexpr std::size_t registered_bytes = std::size_t{2} << 20;

  static Cuda::StreamRef cuda_stream(NativeStream stream);

  /// Never `ncclAvg`, which rounds 1/N to the dtype and turns off NCCL's fastest kernels.
  static ncclRedOp_t nccl_op(ReduceOp op) {
    return op == ReduceOp::sum ? ncclSum : op == ReduceOp::max ? ncclMax : ncclMin;
  }

  [[nodiscard]] bool can_reduce(DType dtype) const override { return nccl_type(dtype).has_value(); }

  SHARDLIB_BODY void reduce_scatter(Call const& call, void const* in, void* out,
                                    NativeStream stream) override;
  SHARDLIB_BODY void all_reduce(Call const& call, void const* in, void* out,
                                NativeStream stream) override;
  void reduce(char const* name, decltype(&ncclAllReduce) function, Call const& call, void const* in,
              void* out, NativeStream stream);

  template <class Invoke>
  void enqueue(char const* function, Call const& call, Cuda::StreamRef stream, Invoke invoke) {
    auto const launch = [&] {
      communicator_->run(function, call,
                         [&](ncclComm_t comm) { return invoke(comm, stream.get()); });
    };
    job_.take_turn(stream, launch);
    job_.track(call, stream);
  }

  template <class Invoke>
  void collective(char const* function, Call const& call, NativeStream stream, Invoke invoke) {
    if (job_.options().check_calls) compare(call);
    lineage().note(call);
    enqueue(function, call, cuda_stream(stream), invoke);
  }

  /// Stands for any call of a group of one. NCCL would only copy, and leaks a little in each.
  void copy_alone(void* to, void const* from, std::size_t bytes, NativeStream stream);

  void compare(Call const& call);
  void gather_through_device(Call const& call, Outgoing in, void* out);

  // A copy to or from pageable memory may wait for its stream with no deadline, so both of these
  // wait for the stream first.

  std::byte* staging(std::size_t bytes);
  void unstage(void* host, std::size_t bytes);

  std::shared_ptr<NcclCommunicator> communicator_;
  NcclJob& job_;
  Cuda::StreamRef side_;
  Buffer<std::int32_t, Cuda> barrier_word_;
  Buffer<std::byte, Cuda> staging_;
  std::vector<SignedCall> calls_;
  LastUse<Cuda> last_barrier_{side_};
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/nccl/transport.ipp>
#endif
