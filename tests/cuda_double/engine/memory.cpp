#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "cuda_double/engine/memory.hpp"
#include "cuda_double/engine/report.hpp"

namespace cuda_double {
namespace {

constexpr std::size_t arena_bytes = std::size_t{64} << 30;  // Address space only.
constexpr std::size_t quarantine_limit = std::size_t{32} << 20;
constexpr std::size_t huge_page = std::size_t{2} << 20;
constexpr std::size_t alignment = 256;

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

std::uintptr_t address(void const* data) { return reinterpret_cast<std::uintptr_t>(data); }

bool is_poison(std::byte const* data, std::size_t bytes) {
  return data[0] == std::byte{0xFF} && std::memcmp(data, data + 1, bytes - 1) == 0;
}

void protect(std::byte* data, std::size_t bytes, int protection) {
  if (mprotect(data, bytes, protection) != 0) die("cannot change the protection of device memory");
}

}  // namespace

void poison(void* data, std::size_t bytes) {
  if (bytes != 0) std::memset(data, 0xFF, bytes);
}

Memory::Memory() {
  void* const mapping = mmap(nullptr, arena_bytes + huge_page, PROT_NONE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) die("cannot reserve address space for device memory");
  arena_ = reinterpret_cast<std::byte*>(round_up(address(mapping), huge_page));
  madvise(arena_, arena_bytes, MADV_HUGEPAGE);  // The cost of mprotect grows with the page count.
}

std::size_t Memory::free_bytes() const { return capacity_ - std::min(live_bytes_, capacity_); }

Block* Memory::allocate(std::size_t bytes, Block::Origin origin, int device) {
  bool const pinned = origin == Block::Origin::pinned;
  if (bytes > arena_bytes || (!pinned && bytes > free_bytes())) return nullptr;
  std::size_t const footprint = round_up(bytes, alignment) + alignment;

  Block* block = nullptr;
  if (!pinned) {
    block = place_on_device(footprint);
  } else if (auto* data = static_cast<std::byte*>(std::aligned_alloc(alignment, footprint))) {
    block = &(blocks_[data] = {.data = data, .footprint = footprint});
  }
  if (block == nullptr) return nullptr;

  *block = {block->data, bytes, block->footprint, origin, device};
  if (!pinned) {
    live_bytes_ += bytes;
    if (origin == Block::Origin::pool) pooled_bytes_ -= std::min(bytes, pooled_bytes_);
    pooled_bytes_ = std::min(pooled_bytes_, free_bytes());
    expose();
  }
  poison(block->data, block->footprint);
  return block;
}

Block* Memory::place_on_device(std::size_t footprint) {
  auto const spare = spare_by_footprint_.lower_bound(footprint);
  if (spare != spare_by_footprint_.end() && spare->first <= 2 * footprint) {
    return spare_by_footprint_.extract(spare).mapped();
  }
  if (footprint > arena_bytes - arena_used_) return nullptr;
  std::byte* const data = arena_ + arena_used_;
  arena_used_ += footprint;
  return &(blocks_[data] = {.data = data, .footprint = footprint});
}

void Memory::disown(Block& block) {
  block.owned = false;
  if (block.on_device()) live_bytes_ -= block.bytes;
  if (block.origin == Block::Origin::pool) pooled_bytes_ += block.bytes;
}

void Memory::release(Block& block) {
  if (block.on_device()) expose();
  if (!block.usable) fault(concat("the free of ", block.data, " ran before its allocation"));
  if (!is_poison(block.data + block.bytes, block.footprint - block.bytes)) {
    fault(concat("something wrote past the end of the ", block.bytes, " bytes at ", block.data));
  }
  poison(block.data, block.footprint);
  block.usable = false;
  if (!block.on_device()) {
    std::free(blocks_.extract(block.data).mapped().data);
    return;
  }

  // Evicting first keeps even the largest block in quarantine until the next free.
  while (quarantined_bytes_ > quarantine_limit) {
    Block* const oldest = quarantine_.front();
    quarantine_.pop_front();
    quarantined_bytes_ -= oldest->footprint;
    audit(*oldest);
    spare_by_footprint_.emplace(oldest->footprint, oldest);
  }
  quarantine_.push_back(&block);
  quarantined_bytes_ += block.footprint;
  unaudited_ = std::min(unaudited_ + 1, quarantine_.size());
}

Block* Memory::containing(void const* data, std::size_t bytes) {
  auto const next = blocks_.upper_bound(data);
  if (next == blocks_.begin()) return nullptr;
  Block& block = std::prev(next)->second;
  std::size_t const offset = address(data) - address(block.data);
  return offset <= block.bytes && bytes <= block.bytes - offset ? &block : nullptr;
}

Block* Memory::find(void const* data, std::size_t bytes) {
  Block* const block = containing(data, bytes);
  return block != nullptr && block->owned ? block : nullptr;
}

bool Memory::is_device_address(void const* data) const {
  return address(data) - address(arena_) < arena_bytes;
}

std::span<std::byte const> Memory::device_addresses() const { return {arena_, arena_bytes}; }

void Memory::expose() {
  if (exposed_bytes_ >= arena_used_) return;
  exposed_bytes_ = round_up(arena_used_, huge_page);
  protect(arena_, exposed_bytes_, PROT_READ | PROT_WRITE);
}

void Memory::hide() {
  if (exposed_bytes_ != 0) protect(arena_, exposed_bytes_, PROT_NONE);
  exposed_bytes_ = 0;
}

bool Memory::access(void const* data, std::size_t bytes, char const* operation) {
  if (bytes == 0) return true;
  expose();
  Block const* const block = containing(data, bytes);
  if (block != nullptr && block->usable) return true;
  fault(concat(operation, " used ", bytes, " bytes at ", data,
               " after their free or before their allocation; is a stream wait missing?"));
  return false;
}

void Memory::audit_recently_freed() {
  for (; unaudited_ != 0; --unaudited_) audit(*quarantine_[quarantine_.size() - unaudited_]);
}

void Memory::audit_all_freed() {
  unaudited_ = quarantine_.size();
  audit_recently_freed();
}

void Memory::audit(Block const& freed) {
  expose();
  if (is_poison(freed.data, freed.footprint)) return;
  fault(concat("a kernel wrote to the ", freed.bytes, " bytes at ", freed.data,
               " after their free; is a stream wait missing?"));
}

void Memory::fault(std::string const& message) {
  if (!faulted_) report(message);
  faulted_ = true;
}

}  // namespace cuda_double
