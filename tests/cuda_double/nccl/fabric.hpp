// The memory that the ranks of one communicator share.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace cuda_double {

inline constexpr int max_ranks = 16;

/// A byte stream from one rank to another. Neither end ever blocks.
struct Channel {
  /// Both return the number of bytes moved.
  std::size_t push(std::span<std::byte const> bytes);
  std::size_t pop(std::span<std::byte> bytes);

  // Messages that each end has begun. The end that is behind is keeping the other waiting.
  std::atomic<std::uint64_t> sends_begun;
  std::atomic<std::uint64_t> receives_begun;

  std::atomic<std::uint64_t> pushed;
  std::atomic<std::uint64_t> popped;
  std::array<std::byte, 256 * 1024> ring;
};

/// What an `ncclUniqueId` holds.
struct FabricId {
  std::uint64_t magic;
  std::uint64_t nonce;
  int segment;
};

/// One rank's part in a split. It offers a fabric, in case it comes first in its new group.
struct SplitOffer {
  std::atomic<std::uint64_t> round;
  int color;
  int key;
  FabricId fabric;
};

struct Seat {
  std::atomic<bool> claimed;
  std::atomic<bool> ready;
  int ranks;
  int device;
  std::size_t host;
  std::array<SplitOffer, 2> splits;  // By parity: a rank gets at most one round ahead of another.
};

/// Lives in a System V segment that is marked for removal at birth. Linux still lets others attach
/// it, and drops it with its last user, however that user ends. It starts as zeros, and pages that
/// no rank touches cost nothing.
struct Fabric {
  /// Both return null on failure.
  static std::shared_ptr<Fabric> create();
  static std::shared_ptr<Fabric> attach(FabricId const& id);

  Channel& channel(int from, int to) { return channels[from][to]; }

  FabricId id;
  std::array<Seat, max_ranks> seats;

  // The first disagreement that any rank finds, which fails them all.
  std::atomic<bool> mismatch_claimed;
  std::atomic<bool> mismatch_ready;
  std::array<char, 512> mismatch;

  std::array<std::array<Channel, max_ranks>, max_ranks> channels;
};

}  // namespace cuda_double
