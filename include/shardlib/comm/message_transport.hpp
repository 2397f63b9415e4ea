#pragma once

#include <shardlib/comm/transport.hpp>

#include <memory>
#include <span>

namespace shardlib::detail {

/// Builds every collective from messages between two ranks' host memory. The transports over MPI
/// and over a caller's own exchange derive from it, and so check their calls alike.
class MessageTransport : public Transport {
 public:
  SHARDLIB_BODY void barrier(Call const& call, NativeStream stream) override;
  SHARDLIB_BODY void all_gather(Call const& call, Outgoing in, void* out,
                                NativeStream stream) final;
  SHARDLIB_BODY void broadcast(Call const& call, Incoming data, NativeStream stream) final;
  SHARDLIB_BODY void all_to_all(Call const& call, std::span<Outgoing const> sends,
                                std::span<Incoming const> receives, NativeStream stream) final;
  SHARDLIB_BODY void exchange(PairedCalls const& calls, Outgoing out, Incoming in,
                              NativeStream stream) final;
  SHARDLIB_BODY void host_all_gather(Call const& call, Outgoing in, void* out) final;
  SHARDLIB_BODY void host_broadcast(Call const& call, Incoming data) final;
  SHARDLIB_BODY Allocation allocate(Call const& call) final;
  SHARDLIB_BODY void require_memory(std::string_view what, std::uint64_t bytes) final;

 protected:
  struct Settings {
    /// Gives what `allocate` returns.
    std::shared_ptr<Allocator> allocator;
    /// Gives the memory that the host channel works in, which a transfer that timed out may keep.
    std::shared_ptr<Allocator> staging;
    bool check_calls;
    /// Zero picks what suits caches.
    std::size_t chunk_bytes = 0;
  };

  MessageTransport(int rank, int size, Settings settings);

  /// Each starts a message to or from another rank, and `wait` ends all that have started.
  /// @{
  virtual void post_send(Call const& call, Outgoing out, int peer) = 0;
  virtual void post_receive(Call const& call, Incoming in, int peer) = 0;
  virtual void wait(Call const& call) = 0;
  /// @}
  /// Throws the failure, as every later call then does.
  virtual void fail(Failure const& failure) = 0;

  /// These send a message to each rank, unless the transport has a better way.
  /// @{
  SHARDLIB_BODY virtual void gather(Call const& call, Outgoing in, void* out);
  SHARDLIB_BODY virtual void spread(Call const& call, Incoming data);
  /// @}

  /// Enters a call, and under `check_calls` compares it at once.
  void check(Call const& call);
  void compare(Call const& call);

 private:
  /// The bytes that a rank stages over all peers. What has arrived is then folded while it is still
  /// in cache (`bench/run step`).
  static constexpr std::size_t staged_bytes = std::size_t{4} << 20;

  void with_each_peer(Call const& call, Callback<Outgoing(int)> send_to,
                      Callback<Incoming(int)> receive_from);

  Settings settings_;
  /// Room for every rank's `SignedCall`.
  Allocation calls_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/message_transport.ipp>
#endif
