#include <sys/shm.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "cuda_double/nccl/fabric.hpp"

namespace cuda_double {
namespace {

constexpr std::uint64_t id_magic = 0x656c62756f64;

static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "processes cannot share a lock");

std::shared_ptr<Fabric> map(int segment) {
  void* const mapping = shmat(segment, nullptr, 0);
  if (reinterpret_cast<std::intptr_t>(mapping) == -1) return nullptr;
  return {static_cast<Fabric*>(mapping), [](Fabric* fabric) { shmdt(fabric); }};
}

}  // namespace

std::size_t Channel::push(std::span<std::byte const> bytes) {
  std::size_t const offset = pushed % ring.size();
  std::size_t const room = ring.size() - (pushed - popped);
  std::size_t const size = std::min({bytes.size(), room, ring.size() - offset});
  if (size == 0) return 0;
  std::memcpy(&ring[offset], bytes.data(), size);
  pushed += size;
  return size;
}

std::size_t Channel::pop(std::span<std::byte> bytes) {
  std::size_t const offset = popped % ring.size();
  std::size_t const waiting = pushed - popped;
  std::size_t const size = std::min({bytes.size(), waiting, ring.size() - offset});
  if (size == 0) return 0;
  std::memcpy(bytes.data(), &ring[offset], size);
  popped += size;
  return size;
}

std::shared_ptr<Fabric> Fabric::create() {
  int const segment = shmget(IPC_PRIVATE, sizeof(Fabric), IPC_CREAT | SHM_NORESERVE | 0600);
  if (segment == -1) return nullptr;
  auto fabric = map(segment);
  shmctl(segment, IPC_RMID, nullptr);
  if (fabric) fabric->id = {id_magic, std::random_device{}(), segment};
  return fabric;
}

std::shared_ptr<Fabric> Fabric::attach(FabricId const& id) {
  if (id.magic != id_magic) return nullptr;
  auto fabric = map(id.segment);
  bool const same = fabric && fabric->id.magic == id_magic && fabric->id.nonce == id.nonce;
  return same ? fabric : nullptr;  // The kernel reuses segment numbers.
}

}  // namespace cuda_double
