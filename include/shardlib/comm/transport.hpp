#pragma once

#include <shardlib/comm/call.hpp>
#include <shardlib/comm/lineage.hpp>
#include <shardlib/core/callback.hpp>
#include <shardlib/device/allocator.hpp>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace shardlib {

/// Bytes that a call reads.
struct Outgoing {
  void const* data = nullptr;  ///< The first byte.
  std::size_t bytes = 0;       ///< How many.
};

/// Bytes that a call writes.
struct Incoming {
  void* data = nullptr;   ///< The first byte.
  std::size_t bytes = 0;  ///< How many.
};

namespace detail {

/// A send and a receive that proceed together. One whose `peer` is `nobody` is left out.
struct PairedCalls {
  static constexpr int nobody = -1;

  Call send{.operation = Operation::send, .peer = nobody};
  Call receive{.operation = Operation::receive, .peer = nobody};

  [[nodiscard]] bool sends() const { return send.peer != nobody; }
  [[nodiscard]] bool receives() const { return receive.peer != nobody; }
  /// The call that errors name.
  [[nodiscard]] Call const& named() const { return receives() ? receive : send; }
};

/// The capability of a transport whose ranks can read each other's memory.
class PeerMemory {
 public:
  /// Reads one window, given its first byte, its length, and every rank's address of it.
  using Reader = Callback<void(std::size_t, std::size_t, void const* const*)>;

  /// Collective. Rank r reads `pieces[r]` of every rank, a window at a time. All pieces for one
  /// reader are equally long. It returns once the pieces may be written again.
  virtual void read_pieces(Call const& call, std::span<Outgoing const> pieces, Reader reader) = 0;

  /// Collective. Every rank reads a snapshot of every rank's `piece`, and may overwrite its own.
  virtual void read_snapshots(Call const& call, Outgoing piece, Reader reader) = 0;

  /// Writes or reads the next bytes of a message, given their place and their number. All but the
  /// last of these windows are a multiple of 8 bytes.
  using Window = Callback<void(std::byte*, std::size_t)>;

  /// `Transport::exchange` with no copy of its own: the caller packs and unpacks the shared memory.
  virtual void exchange_in_place(PairedCalls const& calls, Window pack, Window unpack) = 0;

  /// Reads or writes other ranks' arrays, given the address of each rank's.
  using Visitor = Callback<void(std::span<std::byte* const>)>;

  /// Collective. If every rank's array lies in the group's own memory, calls `visit` and returns
  /// true once all ranks have done so. Otherwise it returns false on every rank.
  virtual bool visit_in_place(Call const& call, Incoming own, Visitor visit) = 0;

  /// The buffers of one `allocate` lie side by side in rank order, if their size is a multiple of
  /// 64 bytes. Returns the start of them all, given this rank's.
  [[nodiscard]] virtual void const* all_buffers(void const* own) const = 0;

 protected:
  ~PeerMemory() = default;
};

/// The capability of a transport that has reductions of its own. They take their count, dtype and
/// operation from `call`, the dtype being its `wire`.
class NativeReductions {
 public:
  [[nodiscard]] virtual bool can_reduce(DType dtype) const = 0;
  virtual void reduce_scatter(Call const& call, void const* in, void* out, NativeStream stream) = 0;
  virtual void all_reduce(Call const& call, void const* in, void* out, NativeStream stream) = 0;

 protected:
  ~NativeReductions() = default;
};

/// Moves bytes between the ranks of one group. This is the one place where a type is erased.
///
/// Arguments have been checked. `call` is the user's call, of which this may be one step. Its
/// `peer` is the root of a broadcast, or the other end of a send or receive.
class Transport {
 public:
  /// Sizes `chunk_bytes`: the user's hint, or else a peer's share of a total, rounded up.
  struct ChunkRule {
    std::size_t hint;
    std::size_t total;
    std::size_t multiple;
  };

  Transport(int rank, int size, ChunkRule chunk)
      : rank_{rank},
        size_{size},
        chunk_bytes_{chunk.hint != 0
                         ? round_up<std::size_t>(chunk.hint, 8)
                         : round_up(chunk.total / static_cast<std::size_t>(size), chunk.multiple)},
        lineage_{rank, size} {}
  Transport(Transport const&) = delete;
  Transport& operator=(Transport const&) = delete;
  virtual ~Transport() = default;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] CallBalance& lineage() { return lineage_; }
  /// How much an algorithm should stage for one peer at a time. It is a multiple of 8.
  [[nodiscard]] std::size_t chunk_bytes() const { return chunk_bytes_; }

  // In the order of a stream, on the placement's memory.
  virtual void barrier(Call const& call, NativeStream stream) = 0;
  virtual void all_gather(Call const& call, Outgoing in, void* out, NativeStream stream) = 0;
  virtual void broadcast(Call const& call, Incoming data, NativeStream stream) = 0;
  /// One entry for each rank. This rank's two entries may be the same memory.
  virtual void all_to_all(Call const& call, std::span<Outgoing const> sends,
                          std::span<Incoming const> receives, NativeStream stream) = 0;
  /// Only the two peers take part. Neither message waits for the other.
  virtual void exchange(PairedCalls const& calls, Outgoing out, Incoming in,
                        NativeStream stream) = 0;

  /// Collective, but it moves nothing and waits for nobody. It stands for a call that ranks must
  /// all make although this transport has no work in it, and a later call finds out if they did
  /// not.
  virtual void imply(Call const& call) { lineage_.note(call); }

  // Blocking, on host memory. These always compare their calls.
  virtual void host_all_gather(Call const& call, Outgoing in, void* out) = 0;
  virtual void host_broadcast(Call const& call, Incoming data) = 0;

  /// Waits for a stream, while watching the deadline and the other ranks.
  virtual void synchronize(NativeStream stream) = 0;

  /// Collective. Memory that this transport moves fastest; `call.count` bytes on every rank.
  virtual Allocation allocate(Call const& call) = 0;
  /// The same, for memory that all ranks pass at equal offsets in every call. Only that is safe to
  /// register with a network.
  virtual Allocation allocate_symmetric(Call const& call) { return allocate(call); }

  /// Collective. Throws on every rank unless each can still allocate its `bytes`.
  virtual void require_memory(std::string_view what, std::uint64_t bytes) = 0;

  /// Collective. `members` are the ranks of this rank's new group, in their new order. A rank that
  /// joins none passes none, and gets null.
  virtual std::shared_ptr<Transport> split(std::span<int const> members) = 0;

  /// Tells the other ranks that this one has failed, if the transport has a way to.
  virtual void announce(Failure const& /*failure*/) {}

  /// Throws if a rank has failed. It is polled by a rank that waits on another transport.
  virtual void look_for_failures() { synchronize({}); }

  virtual PeerMemory* peer_memory() { return nullptr; }
  virtual NativeReductions* native_reductions() { return nullptr; }

 protected:
  /// Enters an all-to-all's counts, which only its two ends know.
  void note_counts(std::span<Outgoing const> sends, std::span<Incoming const> receives) {
    for (std::size_t peer = 0; peer < sends.size(); ++peer)
      lineage_.note_bytes(static_cast<int>(peer), sends[peer].bytes, receives[peer].bytes);
  }

  /// Collective. Tells every rank this one's call through `gather`, which works in place in
  /// `calls`. Returns the failure if ranks differ in that call or in an earlier one. Every
  /// comparison has one size, so it completes even when the calls differ.
  std::optional<Failure> compare_calls(Call const& call, std::span<SignedCall> calls,
                                       Callback<void(Outgoing own, void* all)> gather) {
    SignedCall& own = calls[static_cast<std::size_t>(rank_)];
    own = lineage_.sign(call);
    gather({&own, sizeof(own)}, calls.data());
    return lineage_.compare(calls);
  }

  /// This rank's number in the new group of a `split`.
  [[nodiscard]] int rank_among(std::span<int const> members) const {
    return static_cast<int>(std::ranges::find(members, rank_) - members.begin());
  }

  /// The members of a `split` in a wider numbering, in which this group's ranks are `numbers`.
  static std::vector<int> renumbered(std::span<int const> members, std::span<int const> numbers) {
    std::vector<int> wider(members.size());
    std::ranges::transform(members, wider.begin(), [&](int member) { return numbers[member]; });
    return wider;
  }

 private:
  int rank_;
  int size_;
  std::size_t chunk_bytes_;
  CallBalance lineage_;
};

}  // namespace detail
}  // namespace shardlib
