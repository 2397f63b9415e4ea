#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/core/view.hpp>
#include <shardlib/kernels/block_codec.hpp>

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

// Note [Offloading]
// A kernel that works on pinned memory stalls on PCIe, and never keeps both of its directions busy.
// So a pass over offloaded arrays is cut into chunks, which take turns in two buffers on the GPU.
// While one chunk is computed and copied back, the next is copied in. Tasks are cut only between
// their blocks, so a chunk's kernel gives the bits that the whole task's would.
//
// A buffer has a region for each array of a task, in which neighbours lie as they do on the host.
// One copy then serves many tensors, with the padding between them. That needs arrays of a
// `FlatStorage`, in the order of their memory.

namespace shardlib::detail {

/// The bytes of both buffers, for a source that has offloaded so many.
inline std::size_t offload_buffers_bytes(std::size_t offloaded) {
  // The largest takes a millisecond to fill, which dwarfs the cost of its calls.
  constexpr std::size_t least = 16 << 10;
  constexpr std::size_t most = 32 << 20;
  return offloaded == 0 ? 0 : 2 * std::clamp(round_up(offloaded / 8, least), least, most);
}

/// What a kernel does with an array. One that may leave elements as they are updates it.
enum class ArrayUse : std::uint8_t { read, update, overwrite };

/// The chunks of one pass, and the copies around each. See Note [Offloading].
class OffloadPlan {
 public:
  struct Copy {
    std::byte* host;
    std::byte* staged;
    std::size_t bytes;
    ArrayUse use;
  };

  /// The elements of a task that lie in one chunk.
  class Section {
   public:
    std::size_t chunk;
    Index first;
    Index count;

    /// Where the kernel finds these elements of one of the task's arrays. A null one stays null.
    FloatArray of(FloatArray array, Memory memory, ArrayUse use);
    /// The same for codes, which are updated.
    /// @pre The section has whole blocks.
    BlockCodes of(BlockCodes const& codes, Memory memory);
    /// Brings the rest of the last block along, for a kernel that encodes.
    void take_whole_blocks() { reach_ = round_up(count, block_size); }

   private:
    friend OffloadPlan;

    Section(OffloadPlan& plan, Range elements)
        : chunk{plan.chunks_.size() - 1},
          first{elements.begin},
          count{elements.size()},
          plan_{&plan},
          reach_{count} {}

    void* place(void* array, std::size_t block_bytes, Memory memory, ArrayUse use);

    OffloadPlan* plan_;
    Index reach_;
    std::size_t next_region_ = 0;
  };

  /// It has one chunk, whose kernels work on the arrays where they lie.
  OffloadPlan() = default;
  /// A task has at most `arrays` pinned arrays.
  OffloadPlan(std::span<std::byte> both_buffers, std::size_t arrays);

  /// Cuts a task into sections. Each is to name the same arrays, in the same order.
  void add(Index count, Callback<void(Section&)> take);

  [[nodiscard]] std::size_t chunk_count() const { return chunks_.size(); }
  [[nodiscard]] std::span<Copy const> copies_of(std::size_t chunk) const { return chunks_[chunk]; }
  [[nodiscard]] bool has_copies() const { return !chunks_.front().empty(); }

 private:
  /// An array lies at the same place within such a unit as on the host.
  static constexpr std::size_t alignment = block_size * sizeof(float);

  struct Region {
    std::size_t used = 0;
    std::size_t last_copy = 0;
  };

  /// The elements that the present chunk can still take, in whole blocks.
  [[nodiscard]] Index room() const;
  /// Gives the bytes a place in a region of the present chunk. A gap before them that is shorter
  /// than a block is padding.
  std::byte* stage(std::size_t region, std::span<std::byte> host, std::size_t block_bytes,
                   ArrayUse use);

  std::span<std::byte> buffers_;
  std::size_t region_bytes_ = 0;
  std::vector<Region> regions_;
  std::vector<std::vector<Copy>> chunks_ = std::vector<std::vector<Copy>>(1);
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/offload_plan.ipp>
#endif
