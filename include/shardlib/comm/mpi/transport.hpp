#pragma once

#include <shardlib/comm/message_transport.hpp>
#include <shardlib/comm/mpi/job.hpp>
#include <shardlib/device/cpu.hpp>

#include <algorithm>
#include <memory>
#include <span>

namespace shardlib::detail {

/// The transport for CPU ranks on several hosts.
class MpiTransport final : public MessageTransport, private NativeReductions {
 public:
  /// Takes over `comm`.
  static std::shared_ptr<MpiTransport> owning(std::shared_ptr<MpiJob> const& job, MPI_Comm comm);

  /// Collective. It works on a duplicate, so the caller's messages and shardlib's never mix.
  static std::shared_ptr<MpiTransport> borrowing(std::shared_ptr<MpiJob> const& job, MPI_Comm comm);
  MpiTransport(std::shared_ptr<MpiJob> const& job, std::shared_ptr<Allocator> const& allocator,
               MPI_Comm comm, int rank, int size);
  SHARDLIB_BODY ~MpiTransport() override;

  [[nodiscard]] std::shared_ptr<Allocator> const& allocator() const { return allocator_; }

  /// Collective. The same ranks over shared memory, if they are all on one host.
  std::shared_ptr<Transport> on_shared_memory();
  SHARDLIB_BODY void barrier(Call const& call, NativeStream /*stream*/) override;
  void synchronize(NativeStream /*stream*/) override { job_->raise_if_failed(); }

  SHARDLIB_BODY std::shared_ptr<Transport> split(std::span<int const> members) override;

  NativeReductions* native_reductions() override { return this; }

 private:
  /// A user's messages have a tag of their own, so that they never match the library's.
  static int tag_of(Call const& call) { return call.is_users_message() ? 1 : 0; }

  /// Calls `visit(first byte, elements)` for each message of a transfer. An empty one has none.
  template <class Visit>
  void for_each_message(std::size_t bytes, std::size_t element, Visit visit) const {
    std::size_t const step =
        std::max(job_->options().max_message_bytes / element, std::size_t{1}) * element;
    for (std::size_t first = 0; first < bytes; first += step) {
      visit(first, static_cast<int>(std::min(step, bytes - first) / element));
    }
  }

  SHARDLIB_BODY void post_send(Call const& call, Outgoing out, int peer) override;
  SHARDLIB_BODY void post_receive(Call const& call, Incoming in, int peer) override;
  void wait(Call const& call) override { job_->wait(call); }
  void fail(Failure const& failure) override { job_->fail(failure); }
  SHARDLIB_BODY void gather(Call const& call, Outgoing in, void* out) override;
  SHARDLIB_BODY void spread(Call const& call, Incoming data) override;
  [[nodiscard]] SHARDLIB_BODY bool can_reduce(DType dtype) const override;

  /// A reduction to each owner, since MPI's own reduce-scatter works in place at another offset.
  SHARDLIB_BODY void reduce_scatter(Call const& call, void const* in, void* out,
                                    NativeStream /*stream*/) override;
  SHARDLIB_BODY void all_reduce(Call const& call, void const* in, void* out,
                                NativeStream /*stream*/) override;

  static MPI_Op mpi_op(ReduceOp op) {
    return op == ReduceOp::sum ? MPI_SUM : op == ReduceOp::max ? MPI_MAX : MPI_MIN;
  }

  std::shared_ptr<MpiJob> job_;
  std::shared_ptr<Allocator> allocator_;
  MPI_Comm comm_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/mpi/transport.ipp>
#endif
