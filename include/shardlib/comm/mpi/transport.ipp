#pragma once

#include <shardlib/comm/host_channel.hpp>
#include <shardlib/comm/mpi/transport.hpp>
#include <shardlib/comm/shm/joined_job.hpp>

#include <vector>

namespace shardlib::detail {

/// The dtypes that are worth leaving to MPI, which has no 16-bit floats. `Ordered` serves the rest.
inline MPI_Datatype mpi_type(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::float32: return MPI_FLOAT;
    case DType::float64: return MPI_DOUBLE;
    case DType::int32:   return MPI_INT32_T;
    case DType::uint32:  return MPI_UINT32_T;
    case DType::int64:   return MPI_INT64_T;
    default:             return MPI_DATATYPE_NULL;
  }
  // clang-format on
}

SHARDLIB_BODY std::shared_ptr<MpiTransport> MpiTransport::owning(std::shared_ptr<MpiJob> const& job,
                                                                 MPI_Comm comm) {
  int rank = 0;
  int size = 0;
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  return std::make_shared<MpiTransport>(job, std::make_shared<MpiAllocator>(job), comm, rank, size);
}

SHARDLIB_BODY std::shared_ptr<MpiTransport> MpiTransport::borrowing(
    std::shared_ptr<MpiJob> const& job, MPI_Comm comm) {
  Call const call = host_call("the start of a group");
  auto const copy =
      detail::allocate(std::make_shared<MpiAllocator>(job), sizeof(MPI_Comm), nullptr);
  auto* const made = static_cast<MPI_Comm*>(copy.get());
  job->post("MPI_Comm_idup", call, MPI_Comm_idup, comm, made);
  job->wait(call);
  return owning(job, *made);
}

SHARDLIB_BODY MpiTransport::MpiTransport(std::shared_ptr<MpiJob> const& job,
                                         std::shared_ptr<Allocator> const& allocator, MPI_Comm comm,
                                         int rank, int size)
    : MessageTransport{rank,
                       size,
                       {allocator, allocator, job->options().check_calls,
                        job->options().chunk_bytes}},
      job_{job},
      allocator_{allocator},
      comm_{comm} {}

SHARDLIB_BODY MpiTransport::~MpiTransport() {
  if (!job_->has_stray_requests() && MpiJob::is_running() && job_->allows_this_thread()) {
    MPI_Comm_free(&comm_);
  }
}

SHARDLIB_BODY std::shared_ptr<Transport> MpiTransport::on_shared_memory() {
  HostChannel const host = host_of(*this);
  std::vector<std::uint64_t> const hosts = hosts_of(host);
  if (std::ranges::count(hosts, hosts.front()) < size()) return nullptr;
  // A message may leave only when MPI is next called, and another host may be waiting for it.
  auto const outside = [job = job_] {
    int ignored = 0;
    if (!job->failure() && MpiJob::is_running() && job->allows_this_thread()) {
      MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &ignored, MPI_STATUS_IGNORE);
    }
    return job->failure();
  };
  return join_on_host(host.broadcast("the name of a job", random_job_name(), 0), rank(),
                      {size(), job_->options().timeout}, outside);
}

SHARDLIB_BODY void MpiTransport::barrier(Call const& call, NativeStream /*stream*/) {
  check(call);
  job_->post("MPI_Ibarrier", call, MPI_Ibarrier, comm_);
  job_->wait(call);
}

SHARDLIB_BODY std::shared_ptr<Transport> MpiTransport::split(std::span<int const> members) {
  Call const call{.operation = Operation::split};
  compare(call);
  MPI_Comm comm = MPI_COMM_NULL;
  job_->run("MPI_Comm_split", call, [&] {
    return MPI_Comm_split(comm_, members.empty() ? MPI_UNDEFINED : members.front(),
                          rank_among(members), &comm);
  });
  if (members.empty()) return nullptr;
  auto const part = owning(job_, comm);
  if (!job_->options().shared_memory_subgroups || members.size() == 1) return part;
  auto const local = part->on_shared_memory();
  return local ? local : part;
}

SHARDLIB_BODY void MpiTransport::post_send(Call const& call, Outgoing out, int peer) {
  for_each_message(out.bytes, 1, [&](std::size_t first, int count) {
    job_->post("MPI_Isend", call, MPI_Isend, static_cast<std::byte const*>(out.data) + first, count,
               MPI_BYTE, peer, tag_of(call), comm_);
  });
}

SHARDLIB_BODY void MpiTransport::post_receive(Call const& call, Incoming in, int peer) {
  for_each_message(in.bytes, 1, [&](std::size_t first, int count) {
    job_->post("MPI_Irecv", call, MPI_Irecv, static_cast<std::byte*>(in.data) + first, count,
               MPI_BYTE, peer, tag_of(call), comm_);
    job_->expect(count);
  });
}

SHARDLIB_BODY void MpiTransport::gather(Call const& call, Outgoing in, void* out) {
  // The limit is on the whole, since Open MPI's offsets within it have been `int`s too.
  std::size_t const bytes = in.bytes * static_cast<std::size_t>(size());
  if (bytes == 0 || bytes > job_->options().max_message_bytes) {
    return MessageTransport::gather(call, in, out);
  }
  bool const in_place =
      in.data == static_cast<std::byte*>(out) + in.bytes * static_cast<std::size_t>(rank());
  auto const count = static_cast<int>(in.bytes);
  job_->post("MPI_Iallgather", call, MPI_Iallgather, in_place ? MPI_IN_PLACE : in.data, count,
             MPI_BYTE, out, count, MPI_BYTE, comm_);
  job_->wait(call);
}

SHARDLIB_BODY void MpiTransport::spread(Call const& call, Incoming data) {
  for_each_message(data.bytes, 1, [&](std::size_t first, int count) {
    job_->post("MPI_Ibcast", call, MPI_Ibcast, static_cast<std::byte*>(data.data) + first, count,
               MPI_BYTE, call.peer, comm_);
    job_->wait(call);
  });
}

SHARDLIB_BODY bool MpiTransport::can_reduce(DType dtype) const {
  return mpi_type(dtype) != MPI_DATATYPE_NULL;
}

SHARDLIB_BODY void MpiTransport::reduce_scatter(Call const& call, void const* in, void* out,
                                                NativeStream /*stream*/) {
  check(call);
  for_each_message(
      bytes_of(call.count, call.wire), size_of(call.wire), [&](std::size_t first, int count) {
        void* const to = static_cast<std::byte*>(out) + first;
        for (int owner = 0; owner < size(); ++owner) {
          void const* const from =
              static_cast<std::byte const*>(advance(in, owner * call.count, call.wire)) + first;
          bool const is_own = owner == rank();
          job_->post("MPI_Ireduce", call, MPI_Ireduce, is_own && from == to ? MPI_IN_PLACE : from,
                     is_own ? to : nullptr, count, mpi_type(call.wire), mpi_op(call.op), owner,
                     comm_);
        }
        job_->wait(call);
      });
}

SHARDLIB_BODY void MpiTransport::all_reduce(Call const& call, void const* in, void* out,
                                            NativeStream /*stream*/) {
  check(call);
  for_each_message(
      bytes_of(call.count, call.wire), size_of(call.wire), [&](std::size_t first, int count) {
        job_->post("MPI_Iallreduce", call, MPI_Iallreduce,
                   in == out ? MPI_IN_PLACE : static_cast<std::byte const*>(in) + first,
                   static_cast<std::byte*>(out) + first, count, mpi_type(call.wire),
                   mpi_op(call.op), comm_);
        job_->wait(call);
      });
}

}  // namespace shardlib::detail
