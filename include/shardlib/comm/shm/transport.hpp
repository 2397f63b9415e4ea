#pragma once

#include <shardlib/comm/shm/job.hpp>
#include <shardlib/comm/shm/mailboxes.hpp>
#include <shardlib/comm/shm/regions.hpp>
#include <shardlib/comm/shm/rounds.hpp>
#include <shardlib/comm/transport.hpp>
#include <shardlib/device/cpu.hpp>

#include <exception>
#include <memory>
#include <span>
#include <vector>

namespace shardlib::detail {

/// The transport for threads or processes on one host. See Note [Rounds].
class ShmTransport final : public Transport, private PeerMemory {
 public:
  /// Collective. The group of all ranks of a job.
  static std::shared_ptr<ShmTransport> world(std::shared_ptr<Job> const& job);

  /// Collective over `members`, which are ranks of the job and have just met.
  ShmTransport(std::shared_ptr<Job> job, std::vector<int> members, int rank);
  SHARDLIB_BODY ~ShmTransport() override;

  void barrier(Call const& call, NativeStream /*stream*/) override { rounds_.meet(call); }
  void imply(Call const& call) override { rounds_.imply(call); }

  SHARDLIB_BODY void all_gather(Call const& call, Outgoing in, void* out,
                                NativeStream /*stream*/) override;
  SHARDLIB_BODY void broadcast(Call const& call, Incoming data, NativeStream /*stream*/) override;
  SHARDLIB_BODY void all_to_all(Call const& call, std::span<Outgoing const> sends,
                                std::span<Incoming const> receives,
                                NativeStream /*stream*/) override;
  SHARDLIB_BODY void send(Call const& call, Outgoing data, NativeStream /*stream*/) override;
  SHARDLIB_BODY void receive(Call const& call, Incoming data, NativeStream /*stream*/) override;
  SHARDLIB_BODY void host_all_gather(Call const& call, Outgoing in, void* out) override;
  SHARDLIB_BODY void host_broadcast(Call const& call, Incoming data) override;

  void synchronize(NativeStream /*stream*/) override { job_->raise_if_failed(); }

  SHARDLIB_BODY Allocation allocate(Call const& call) override;
  SHARDLIB_BODY void require_memory(std::string_view what, std::uint64_t bytes) override;
  SHARDLIB_BODY std::shared_ptr<Transport> split(std::span<int const> members) override;

  void announce(Failure const& failure) override { job_->board().report(failure); }
  void look_for_failures() override { job_->look_for_failures(); }

  PeerMemory* peer_memory() override { return job_->settings().zero_copy ? this : nullptr; }

 private:
  /// Both slots and what is read from them stay in a core's L2 cache.
  static constexpr std::size_t default_slot_bytes = 256 << 10;

  SHARDLIB_BODY void read_pieces(Call const& call, std::span<Outgoing const> pieces,
                                 Reader reader) override;
  SHARDLIB_BODY void read_snapshots(Call const& call, Outgoing piece, Reader reader) override;
  [[nodiscard]] SHARDLIB_BODY void const* all_buffers(void const* own) const override;

  [[nodiscard]] std::size_t rounds_bytes() const {
    return Rounds::rank_bytes(members_.size(), chunk_bytes()) * members_.size();
  }

  /// A failure here ends the job, because the other ranks are already waiting for the memory.
  std::shared_ptr<Mapping> share(std::size_t bytes, Call const& call);
  void read(Call const& call, std::span<Outgoing const> pieces, bool may_expose, Reader reader);

  /// Copies each rank's piece to `place_of(rank)`.
  template <class PlaceOf>
  void copy_pieces(Call const& call, std::span<Outgoing const> pieces, PlaceOf place_of) {
    auto const check = [&](std::size_t peer, std::size_t bytes) {
      if (bytes == place_of(peer).bytes) return;
      job_->fail({ErrorKind::mismatch,
                  concat("ranks disagree in ", call, ": rank ", members_[peer], " sends ",
                         bytes / size_of(call.dtype), " elements to rank ", job_->rank(),
                         ", which expects ", place_of(peer).bytes / size_of(call.dtype),
                         ". Exchange the counts first.")});
    };
    auto const copy = [&](std::size_t first, auto data, auto bytes) {
      // Each rank starts with itself, so that no rank's memory is read by all at once.
      for (std::size_t i = 0; i < data.size(); ++i) {
        std::size_t const peer = (static_cast<std::size_t>(rank()) + i) % data.size();
        if (bytes[peer] == 0) continue;
        Cpu::copy(static_cast<std::byte*>(place_of(peer).data) + first, data[peer], bytes[peer],
                  {});
      }
    };
    rounds_.exchange(call, pieces, job_->settings().zero_copy, check, copy);
  }

  std::shared_ptr<Job> job_;
  std::vector<int> members_;
  std::shared_ptr<Mapping> control_;
  Regions regions_;
  Rounds rounds_;
  Mailboxes mailboxes_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/transport.ipp>
#endif
