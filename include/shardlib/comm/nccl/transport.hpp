#pragma once

#include <shardlib/comm/host_channel.hpp>
#include <shardlib/comm/nccl/communicator.hpp>
#include <shardlib/device/buffer.hpp>

#include <nccl.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// The type to reduce in, if any. NCCL has no 16-bit integers, and would sum two `true`s to 2.
inline std::optional<ncclDataType_t> nccl_type(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::float32:  return ncclFloat32;
    case DType::bfloat16: return ncclBfloat16;
    case DType::float16:  return ncclFloat16;
    case DType::float64:  return ncclFloat64;
    case DType::int8:     return ncclInt8;
    case DType::uint8:    return ncclUint8;
    case DType::int32:    return ncclInt32;
    case DType::uint32:   return ncclUint32;
    case DType::int64:    return ncclInt64;
    case DType::uint64:   return ncclUint64;
    default:              return std::nullopt;
  }
  // clang-format on
}

/// The transport for GPUs.
class NcclTransport final : public Transport, private NativeReductions {
 public:
  NcclTransport(std::shared_ptr<NcclCommunicator> communicator, int rank, int ranks)
      : Transport{rank, ranks, {communicator->job()->options().chunk_bytes, staged_bytes, 4096}},
        communicator_{std::move(communicator)},
        job_{*communicator_->job()},
        side_{job_.resources()->side_stream()},
        barrier_word_{1, side_, job_.resources()->allocator()} {
    Cuda::zero(barrier_word_.data(), barrier_word_.bytes(), side_);
    job_.synchronize(side_);
  }

  void barrier(Call const& call, NativeStream stream) override {
    if (size() == 1) return copy_alone(nullptr, nullptr, 0, stream);
    collective("ncclAllReduce", call, stream, [&](ncclComm_t comm, cudaStream_t on) {
      void* const word = barrier_word_.data();
      return ncclAllReduce(word, word, 1, ncclInt32, ncclMax, comm, on);
    });
    last_barrier_.record(cuda_stream(stream));
  }

  void all_gather(Call const& call, Outgoing in, void* out, NativeStream stream) override {
    if (size() == 1) return copy_alone(out, in.data, in.bytes, stream);
    collective("ncclAllGather", call, stream, [&](ncclComm_t comm, cudaStream_t on) {
      return ncclAllGather(in.data, out, in.bytes, ncclUint8, comm, on);
    });
  }

  void broadcast(Call const& call, Incoming data, NativeStream stream) override {
    if (size() == 1) return copy_alone(nullptr, nullptr, 0, stream);
    collective("ncclBroadcast", call, stream, [&](ncclComm_t comm, cudaStream_t on) {
      return ncclBroadcast(data.data, data.data, data.bytes, ncclUint8, call.peer, comm, on);
    });
  }

  void all_to_all(Call const& call, std::span<Outgoing const> sends,
                  std::span<Incoming const> receives, NativeStream stream) override {
    auto const self = static_cast<std::size_t>(rank());
    copy_alone(receives[self].data, sends[self].data, sends[self].bytes, stream);
    if (size() == 1) return;
    collective("ncclSend and ncclRecv", call, stream, [&](ncclComm_t comm, cudaStream_t on) {
      return in_one_group([&] {
        ncclResult_t status = ncclSuccess;
        for (int peer = 0; peer < size() && !is_nccl_error(status); ++peer) {
          auto const at = static_cast<std::size_t>(peer);
          if (peer != rank()) status = post(sends[at], peer, receives[at], peer, comm, on);
        }
        return status;
      });
    });
    note_counts(sends, receives);
  }

  void exchange(PairedCalls const& calls, Outgoing out, Incoming in, NativeStream stream) override {
    if (out.bytes == 0 && in.bytes == 0) return;
    enqueue("ncclSend and ncclRecv", calls.named(), cuda_stream(stream),
            [&](ncclComm_t comm, cudaStream_t on) {
              return in_one_group(
                  [&] { return post(out, calls.send.peer, in, calls.receive.peer, comm, on); });
            });
  }

  void host_all_gather(Call const& call, Outgoing in, void* out) override {
    compare(call);
    gather_through_device(call, in, out);
  }

  void host_broadcast(Call const& call, Incoming data) override {
    compare(call);
    if (data.bytes == 0 || size() == 1) return;
    std::byte* const staged = staging(data.bytes);
    if (rank() == call.peer) Cuda::copy(staged, data.data, data.bytes, side_);
    enqueue("ncclBroadcast", call, side_, [&](ncclComm_t comm, cudaStream_t on) {
      return ncclBroadcast(staged, staged, data.bytes, ncclUint8, call.peer, comm, on);
    });
    unstage(data.data, data.bytes);
  }

  void synchronize(NativeStream stream) override {
    job_.synchronize(cuda_stream(stream));
    communicator_->free_retired();
  }

  Allocation allocate(Call const& call) override {
    job_.require_own_device();
    compare(call);
    Cuda::StreamRef const home = job_.resources()->stream();
    Allocation memory;
    host_of(*this).together("an allocation", [&] {
      memory = detail::allocate(job_.resources()->allocator(), static_cast<std::size_t>(call.count),
                                home.native());
    });
    job_.synchronize(home);
    return memory;
  }

  Allocation allocate_symmetric(Call const& call) override {
    auto const bytes = static_cast<std::size_t>(call.count);
    if (job_.options().register_buffers && !job_.options().allocator && bytes >= registered_bytes) {
      job_.require_own_device();
      compare(call);
      Allocation memory = communicator_->allocate_registered(bytes, call);
      // NCCL needs a buffer to be registered on all ranks or on none.
      auto const succeeded = host_of(*this).all_gather("an allocation", memory ? 1 : 0);
      if (std::ranges::min(succeeded) == 1) return memory;
    }
    return allocate(call);
  }

  void require_memory(std::string_view what, std::uint64_t bytes) override {
    job_.require_own_device();
    synchronize(job_.resources()->stream().native());  // so that what was let go counts as free
    host_of(*this).together(what, [&] {
      // The caller's pool may hold memory that the device does not count as free.
      if (job_.options().allocator || bytes <= free_device_memory()) return;
      throw out_of_device_memory(what, bytes);
    });
  }

  std::shared_ptr<Transport> split(std::span<int const> members) override {
    compare({.operation = Operation::split});
    int const new_rank = rank_among(members);
    auto part = std::make_shared<NcclCommunicator>(communicator_->job());
    part->split_from(*communicator_, members.empty() ? NCCL_SPLIT_NOCOLOR : members.front(),
                     new_rank);
    if (members.empty()) return nullptr;
    return std::make_shared<NcclTransport>(part, new_rank, static_cast<int>(members.size()));
  }

  NativeReductions* native_reductions() override { return this; }

 private:
  /// The bytes that `Ordered` stages over all peers, unless the options give a size.
  static constexpr std::size_t staged_bytes = std::size_t{64} << 20;
  /// `ncclMemAlloc` rounds up to pages of this size.
  static constexpr std::size_t registered_bytes = std::size_t{2} << 20;

  static Cuda::StreamRef cuda_stream(NativeStream stream) {
    if (stream == cudaStreamPerThread) {
      throw UsageError(
          "NCCL launches from a thread of its own, where cudaStreamPerThread is another stream. "
          "Use a stream that you have created.");
    }
    return static_cast<cudaStream_t>(stream);
  }

  /// The messages of one group proceed together, so ranks that send to each other cannot deadlock.
  static ncclResult_t in_one_group(Callback<ncclResult_t()> post_all) {
    if (ncclResult_t const started = ncclGroupStart(); is_nccl_error(started)) return started;
    ncclResult_t const posted = post_all();
    ncclResult_t const ended = ncclGroupEnd();
    return is_nccl_error(posted) ? posted : ended;
  }

  /// Both ends skip an empty message.
  static ncclResult_t post(Outgoing out, int to, Incoming in, int from, ncclComm_t comm,
                           cudaStream_t stream) {
    ncclResult_t const sent =
        out.bytes > 0 ? ncclSend(out.data, out.bytes, ncclUint8, to, comm, stream) : ncclSuccess;
    if (in.bytes == 0 || is_nccl_error(sent)) return sent;
    return ncclRecv(in.data, in.bytes, ncclUint8, from, comm, stream);
  }

  /// Never `ncclAvg`, which rounds 1/N to the dtype and turns off NCCL's fastest kernels.
  static ncclRedOp_t nccl_op(ReduceOp op) {
    return op == ReduceOp::sum ? ncclSum : op == ReduceOp::max ? ncclMax : ncclMin;
  }

  [[nodiscard]] bool can_reduce(DType dtype) const override { return nccl_type(dtype).has_value(); }

  void reduce_scatter(Call const& call, void const* in, void* out, NativeStream stream) override {
    reduce("ncclReduceScatter", ncclReduceScatter, call, in, out, stream);
  }

  void all_reduce(Call const& call, void const* in, void* out, NativeStream stream) override {
    reduce("ncclAllReduce", ncclAllReduce, call, in, out, stream);
  }

  void reduce(char const* name, decltype(&ncclAllReduce) function, Call const& call, void const* in,
              void* out, NativeStream stream) {
    if (size() == 1) return copy_alone(out, in, bytes_of(call.count, call.wire), stream);
    collective(name, call, stream, [&](ncclComm_t comm, cudaStream_t on) {
      return function(in, out, static_cast<std::size_t>(call.count),
                      nccl_type(call.wire).value_or(ncclNumTypes), nccl_op(call.op), comm, on);
    });
  }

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
  void copy_alone(void* to, void const* from, std::size_t bytes, NativeStream stream) {
    job_.raise_if_failed();
    Cuda::copy(to, from, bytes, cuda_stream(stream));
  }

  void compare(Call const& call) {
    calls_.resize(static_cast<std::size_t>(size()));
    auto const tell_all = [&](Outgoing own, void* all) { gather_through_device(call, own, all); };
    if (auto const failure = compare_calls(call, calls_, tell_all)) job_.fail(*failure);
  }

  void gather_through_device(Call const& call, Outgoing in, void* out) {
    if (in.bytes == 0) return;
    if (size() == 1) {
      job_.synchronize(side_);
      return Cpu::copy(out, in.data, in.bytes, {});
    }
    std::size_t const total = in.bytes * static_cast<std::size_t>(size());
    std::byte* const all = staging(total);
    std::byte* const own = all + in.bytes * static_cast<std::size_t>(rank());
    Cuda::copy(own, in.data, in.bytes, side_);
    enqueue("ncclAllGather", call, side_, [&](ncclComm_t comm, cudaStream_t on) {
      return ncclAllGather(own, all, in.bytes, ncclUint8, comm, on);
    });
    unstage(out, total);
  }

  // A copy to or from pageable memory may wait for its stream with no deadline, so both of these
  // wait for the stream first.

  std::byte* staging(std::size_t bytes) {
    job_.synchronize(side_);
    if (bytes > staging_.bytes()) {
      staging_ = {static_cast<Index>(round_up<std::size_t>(bytes, 4096)), side_,
                  job_.resources()->allocator()};
    }
    return staging_.data();
  }

  void unstage(void* host, std::size_t bytes) {
    job_.synchronize(side_);
    Cuda::copy(host, staging_.data(), bytes, side_);
    job_.synchronize(side_);  // the caller's memory may be pinned
  }

  std::shared_ptr<NcclCommunicator> communicator_;
  NcclJob& job_;
  Cuda::StreamRef side_;
  Buffer<std::int32_t, Cuda> barrier_word_;
  Buffer<std::byte, Cuda> staging_;
  std::vector<SignedCall> calls_;
  LastUse<Cuda> last_barrier_{side_};
};

}  // namespace shardlib::detail
