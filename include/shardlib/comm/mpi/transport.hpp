#pragma once

#include <shardlib/comm/mpi/job.hpp>
#include <shardlib/comm/shm/job.hpp>
#include <shardlib/comm/transport.hpp>
#include <shardlib/device/cpu.hpp>

#include <algorithm>
#include <memory>
#include <span>

namespace shardlib::detail {

/// The transport for CPU ranks on several hosts.
class MpiTransport final : public Transport, private NativeReductions {
 public:
  /// Takes over `comm`.
  static std::shared_ptr<MpiTransport> owning(std::shared_ptr<MpiJob> const& job, MPI_Comm comm);

  /// Collective. It works on a duplicate, so the caller's messages and shardlib's never mix.
  static std::shared_ptr<MpiTransport> borrowing(std::shared_ptr<MpiJob> const& job, MPI_Comm comm);
  MpiTransport(std::shared_ptr<MpiJob> job, MPI_Comm comm, int rank, int size);
  SHARDLIB_BODY ~MpiTransport() override;

  [[nodiscard]] std::shared_ptr<Allocator> const& allocator() const { return allocator_; }

  /// Collective. The same ranks over shared memory, if they are all on one host.
  std::shared_ptr<Transport> on_shared_memory(JobSettings settings);
  SHARDLIB_BODY void barrier(Call const& call, NativeStream /*stream*/) override;
  SHARDLIB_BODY void all_gather(Call const& call, Outgoing in, void* out,
                                NativeStream /*stream*/) override;
  SHARDLIB_BODY void broadcast(Call const& call, Incoming data, int root,
                               NativeStream /*stream*/) override;
  SHARDLIB_BODY void all_to_all(Call const& call, std::span<Outgoing const> sends,
                                std::span<Incoming const> receives,
                                NativeStream /*stream*/) override;
  SHARDLIB_BODY void send(Call const& call, Outgoing data, NativeStream /*stream*/) override;
  SHARDLIB_BODY void receive(Call const& call, Incoming data, NativeStream /*stream*/) override;

  // Both work in memory of their own, which can be left to MPI if they time out.

  SHARDLIB_BODY void host_all_gather(Call const& call, Outgoing in, void* out) override;
  SHARDLIB_BODY void host_broadcast(Call const& call, Incoming data, int root) override;

  void synchronize(NativeStream /*stream*/) override { job_->raise_if_failed(); }

  SHARDLIB_BODY Allocation allocate(Call const& call) override;
  SHARDLIB_BODY void require_memory(std::string_view what, std::uint64_t bytes) override;
  SHARDLIB_BODY std::shared_ptr<Transport> split(std::span<int const> members) override;
  [[nodiscard]] SHARDLIB_BODY std::size_t chunk_bytes() const override;

  NativeReductions* native_reductions() override { return this; }

 private:
  /// Over all peers. What has arrived is folded while it is still in cache (`bench/run step`).
  static constexpr std::size_t default_staged_bytes = std::size_t{4} << 20;
  static constexpr int collective_tag = 0;
  static constexpr int pair_tag = 1;

  /// Calls `visit(first byte, elements)` for each message of a transfer. An empty one has none.
  template <class Visit>
  void for_each_message(std::size_t bytes, std::size_t element, Visit visit) const {
    std::size_t const step =
        std::max(job_->options().max_message_bytes / element, std::size_t{1}) * element;
    for (std::size_t first = 0; first < bytes; first += step) {
      visit(first, static_cast<int>(std::min(step, bytes - first) / element));
    }
  }

  void post_send(Call const& call, Outgoing out, int peer, int tag);
  void post_receive(Call const& call, Incoming in, int peer, int tag);

  /// Each rank starts with its neighbour, so that no rank is sent to by all at once.
  template <class SendTo, class ReceiveFrom>
  void exchange(Call const& call, SendTo send_to, ReceiveFrom receive_from) {
    for (int step = 1; step < size(); ++step) {
      int const peer = (rank() + size() - step) % size();
      post_receive(call, receive_from(static_cast<std::size_t>(peer)), peer, collective_tag);
    }
    for (int step = 1; step < size(); ++step) {
      int const peer = (rank() + step) % size();
      post_send(call, send_to(static_cast<std::size_t>(peer)), peer, collective_tag);
    }
    auto const self = static_cast<std::size_t>(rank());
    Cpu::copy(receive_from(self).data, send_to(self).data, send_to(self).bytes, {});
    job_->wait(call);
  }

  void gather(Call const& call, Outgoing in, void* out);
  void spread(Call const& call, Incoming data, int root);
  [[nodiscard]] SHARDLIB_BODY bool can_reduce(DType dtype) const override;

  /// A reduction to each owner, since MPI's own reduce-scatter works in place at another offset.
  SHARDLIB_BODY void reduce_scatter(Call const& call, void const* in, void* out,
                                    NativeStream /*stream*/) override;
  SHARDLIB_BODY void all_reduce(Call const& call, void const* in, void* out,
                                NativeStream /*stream*/) override;

  static MPI_Op mpi_op(ReduceOp op) {
    return op == ReduceOp::sum ? MPI_SUM : op == ReduceOp::max ? MPI_MAX : MPI_MIN;
  }

  void check(Call const& call) {
    if (job_->options().check_calls) compare(call);
    lineage().note(call);
  }

  /// Every comparison is the same size, so it completes even when the calls differ.
  void compare(Call const& call);

  std::shared_ptr<MpiJob> job_;
  std::shared_ptr<Allocator> allocator_;
  MPI_Comm comm_;
  /// Room for every rank's `SignedCall`.
  Allocation calls_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/mpi/transport.ipp>
#endif
