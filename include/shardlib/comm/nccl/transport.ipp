#pragma once

#include <shardlib/comm/host_channel.hpp>
#include <shardlib/comm/nccl/transport.hpp>

#include <algorithm>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY std::optional<ncclDataType_t> nccl_type(DType dtype) {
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

SHARDLIB_BODY NcclTransport::NcclTransport(std::shared_ptr<NcclCommunicator> communicator, int rank,
                                           int ranks)
    : Transport{rank, ranks, {communicator->job()->options().chunk_bytes, 64 << 20, 4096}},
      communicator_{std::move(communicator)},
      job_{*communicator_->job()},
      side_{job_.resources()->side_stream()},
      barrier_word_{1, side_, job_.resources()->allocator()} {
  Cuda::zero(barrier_word_.data(), barrier_word_.bytes(), side_);
  job_.synchronize(side_);
}

SHARDLIB_BODY void NcclTransport::barrier(Call const& call, NativeStream stream) {
  if (size() == 1) return copy_alone(nullptr, nullptr, 0, stream);
  collective("ncclAllReduce", call, stream, [&](ncclComm_t comm, cudaStream_t on) {
    void* const word = barrier_word_.data();
    return ncclAllReduce(word, word, 1, ncclInt32, ncclMax, comm, on);
  });
  last_barrier_.record(cuda_stream(stream));
}

SHARDLIB_BODY void NcclTransport::all_gather(Call const& call, Outgoing in, void* out,
                                             NativeStream stream) {
  if (size() == 1) return copy_alone(out, in.data, in.bytes, stream);
  collective("ncclAllGather", call, stream, [&](ncclComm_t comm, cudaStream_t on) {
    return ncclAllGather(in.data, out, in.bytes, ncclUint8, comm, on);
  });
}

SHARDLIB_BODY void NcclTransport::broadcast(Call const& call, Incoming data, NativeStream stream) {
  if (size() == 1) return copy_alone(nullptr, nullptr, 0, stream);
  collective("ncclBroadcast", call, stream, [&](ncclComm_t comm, cudaStream_t on) {
    return ncclBroadcast(data.data, data.data, data.bytes, ncclUint8, call.peer, comm, on);
  });
}

SHARDLIB_BODY void NcclTransport::all_to_all(Call const& call, std::span<Outgoing const> sends,
                                             std::span<Incoming const> receives,
                                             NativeStream stream) {
  auto const self = static_cast<std::size_t>(rank());
  copy_alone(receives[self].data, sends[self].data, sends[self].bytes, stream);
  if (size() == 1) return;
  collective("ncclSend and ncclRecv", call, stream, [&](ncclComm_t comm, cudaStream_t on) {
    ncclResult_t status = ncclGroupStart();
    if (is_nccl_error(status)) return status;
    // Both ends skip an empty message.
    for (int peer = 0; peer < size() && !is_nccl_error(status); ++peer) {
      Outgoing const out = sends[static_cast<std::size_t>(peer)];
      Incoming const in = receives[static_cast<std::size_t>(peer)];
      if (peer == rank()) continue;
      if (out.bytes > 0) status = ncclSend(out.data, out.bytes, ncclUint8, peer, comm, on);
      if (in.bytes > 0 && !is_nccl_error(status)) {
        status = ncclRecv(in.data, in.bytes, ncclUint8, peer, comm, on);
      }
    }
    ncclResult_t const ended = ncclGroupEnd();
    return is_nccl_error(status) ? status : ended;
  });
  note_counts(sends, receives);
}

SHARDLIB_BODY void NcclTransport::send(Call const& call, Outgoing data, NativeStream stream) {
  if (data.bytes == 0) return;
  enqueue("ncclSend", call, cuda_stream(stream), [&](ncclComm_t comm, cudaStream_t on) {
    return ncclSend(data.data, data.bytes, ncclUint8, call.peer, comm, on);
  });
}

SHARDLIB_BODY void NcclTransport::receive(Call const& call, Incoming data, NativeStream stream) {
  if (data.bytes == 0) return;
  enqueue("ncclRecv", call, cuda_stream(stream), [&](ncclComm_t comm, cudaStream_t on) {
    return ncclRecv(data.data, data.bytes, ncclUint8, call.peer, comm, on);
  });
}

SHARDLIB_BODY void NcclTransport::host_all_gather(Call const& call, Outgoing in, void* out) {
  compare(call);
  gather_through_device(call, in, out);
}

SHARDLIB_BODY void NcclTransport::host_broadcast(Call const& call, Incoming data) {
  compare(call);
  if (data.bytes == 0 || size() == 1) return;
  std::byte* const staged = staging(data.bytes);
  if (rank() == call.peer) Cuda::copy(staged, data.data, data.bytes, side_);
  enqueue("ncclBroadcast", call, side_, [&](ncclComm_t comm, cudaStream_t on) {
    return ncclBroadcast(staged, staged, data.bytes, ncclUint8, call.peer, comm, on);
  });
  unstage(data.data, data.bytes);
}

SHARDLIB_BODY void NcclTransport::synchronize(NativeStream stream) {
  job_.synchronize(cuda_stream(stream));
  communicator_->free_retired();
}

SHARDLIB_BODY Allocation NcclTransport::allocate(Call const& call) {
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

SHARDLIB_BODY Allocation NcclTransport::allocate_symmetric(Call const& call) {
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

SHARDLIB_BODY void NcclTransport::require_memory(std::string_view what, std::uint64_t bytes) {
  job_.require_own_device();
  synchronize(job_.resources()->stream().native());  // so that what was let go counts as free
  host_of(*this).together(what, [&] {
    // The caller's pool may hold memory that the device does not count as free.
    if (job_.options().allocator || bytes <= free_device_memory()) return;
    throw out_of_device_memory(what, bytes);
  });
}

SHARDLIB_BODY std::shared_ptr<Transport> NcclTransport::split(std::span<int const> members) {
  compare({.operation = Operation::split});
  int const new_rank = rank_among(members);
  auto part = std::make_shared<NcclCommunicator>(communicator_->job());
  part->split_from(*communicator_, members.empty() ? NCCL_SPLIT_NOCOLOR : members.front(),
                   new_rank);
  if (members.empty()) return nullptr;
  return std::make_shared<NcclTransport>(part, new_rank, static_cast<int>(members.size()));
}

SHARDLIB_BODY Cuda::StreamRef NcclTransport::cuda_stream(NativeStream stream) {
  if (stream == cudaStreamPerThread) {
    throw UsageError(
        "NCCL launches from a thread of its own, where cudaStreamPerThread is another stream. "
        "Use a stream that you have created.");
  }
  return static_cast<cudaStream_t>(stream);
}

SHARDLIB_BODY void NcclTransport::reduce_scatter(Call const& call, void const* in, void* out,
                                                 NativeStream stream) {
  reduce("ncclReduceScatter", ncclReduceScatter, call, in, out, stream);
}

SHARDLIB_BODY void NcclTransport::all_reduce(Call const& call, void const* in, void* out,
                                             NativeStream stream) {
  reduce("ncclAllReduce", ncclAllReduce, call, in, out, stream);
}

SHARDLIB_BODY void NcclTransport::reduce(char const* name, decltype(&ncclAllReduce) function,
                                         Call const& call, void const* in, void* out,
                                         NativeStream stream) {
  if (size() == 1) return copy_alone(out, in, bytes_of(call.count, call.wire), stream);
  collective(name, call, stream, [&](ncclComm_t comm, cudaStream_t on) {
    return function(in, out, static_cast<std::size_t>(call.count),
                    nccl_type(call.wire).value_or(ncclNumTypes), nccl_op(call.op), comm, on);
  });
}

SHARDLIB_BODY void NcclTransport::copy_alone(void* to, void const* from, std::size_t bytes,
                                             NativeStream stream) {
  job_.raise_if_failed();
  Cuda::copy(to, from, bytes, cuda_stream(stream));
}

SHARDLIB_BODY void NcclTransport::compare(Call const& call) {
  calls_.resize(static_cast<std::size_t>(size()));
  auto const tell_all = [&](Outgoing own, void* all) { gather_through_device(call, own, all); };
  if (auto const failure = compare_calls(call, calls_, tell_all)) job_.fail(*failure);
}

SHARDLIB_BODY void NcclTransport::gather_through_device(Call const& call, Outgoing in, void* out) {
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

SHARDLIB_BODY std::byte* NcclTransport::staging(std::size_t bytes) {
  job_.synchronize(side_);
  if (bytes > staging_.bytes()) {
    staging_ = {static_cast<Index>(round_up<std::size_t>(bytes, 4096)), side_,
                job_.resources()->allocator()};
  }
  return staging_.data();
}

SHARDLIB_BODY void NcclTransport::unstage(void* host, std::size_t bytes) {
  job_.synchronize(side_);
  Cuda::copy(host, staging_.data(), bytes, side_);
  job_.synchronize(side_);  // the caller's memory may be pinned
}

}  // namespace shardlib::detail
