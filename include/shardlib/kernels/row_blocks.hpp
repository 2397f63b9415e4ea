#pragma once

#include <shardlib/core/uncached.hpp>
#include <shardlib/kernels/tokens.hpp>

#include <type_traits>

// Walks rows a whole block at a time. A CPU that only moves rows keeps up with memory if it
// branches that seldom (`bench/run llama`).

namespace shardlib::detail {

/// A block of elements in several SIMD registers.
template <class Lanes>
struct BlockLanes {
  static constexpr int width = block_size;
  static constexpr int count = width / Lanes::width;
  struct Vector {
    typename Lanes::Vector part[count];
  };

  SHARDLIB_INLINE static void broadcast(Vector& a, float value) {
    SHARDLIB_UNROLL
    for (int i = 0; i < count; ++i) Lanes::broadcast(a.part[i], value);
  }
  SHARDLIB_INLINE static void add(Vector& a, Vector const& b) {
    SHARDLIB_UNROLL
    for (int i = 0; i < count; ++i) Lanes::add(a.part[i], b.part[i]);
  }
  SHARDLIB_INLINE static void multiply(Vector& a, Vector const& b) {
    SHARDLIB_UNROLL
    for (int i = 0; i < count; ++i) Lanes::multiply(a.part[i], b.part[i]);
  }
  template <class T>
  SHARDLIB_INLINE static void load(Vector& a, T const* from) {
    SHARDLIB_UNROLL
    for (Index i = 0; i < count; ++i) Lanes::load(a.part[i], from + i * Lanes::width);
  }
  template <class T>
  SHARDLIB_INLINE static void store(T* to, Vector const& a) {
    SHARDLIB_UNROLL
    for (Index i = 0; i < count; ++i) Lanes::store(to + i * Lanes::width, a.part[i]);
  }
};

/// For formulas whose arrays are all bf16. One register has the even elements and the next the odd
/// ones, so nothing moves between lanes.
template <class Lanes>
struct PairedLanes : BlockLanes<Lanes> {
  using Block = BlockLanes<Lanes>;
  using Block::load;
  using Block::store;
  using typename Block::Vector;

  SHARDLIB_INLINE static void load(Vector& a, bf16 const* from) {
    SHARDLIB_UNROLL
    for (Index i = 0; i < Block::count; i += 2) {
      typename Lanes::Words pairs;
      __builtin_memcpy(&pairs, from + i * Lanes::width, sizeof(pairs));
      a.part[i] = reinterpret_cast<typename Lanes::Vector>(pairs << 16);
      a.part[i + 1] = reinterpret_cast<typename Lanes::Vector>(pairs & 0xffff0000U);
    }
  }
  SHARDLIB_INLINE static void store(bf16* to, Vector const& a) {
    SHARDLIB_UNROLL
    for (Index i = 0; i < Block::count; i += 2) {
      auto even = reinterpret_cast<typename Lanes::Words>(a.part[i]);
      auto odd = reinterpret_cast<typename Lanes::Words>(a.part[i + 1]);
      round_to_bf16(even);
      round_to_bf16(odd);
      even |= odd << 16;
      __builtin_memcpy(static_cast<void*>(to + i * Lanes::width), &even, sizeof(even));
    }
  }
};

/// Whether a pack is a SIMD register, and so wide that a few hold a block.
template <class P>
inline constexpr bool holds_blocks = P::width >= 8 && !is_gpu_pack<P>;

/// `apply_to` for the whole blocks of the columns, if the pack `holds_blocks`. It returns the other
/// columns. The formula reads arrays of `from_dtype`, and writes `to`.
template <class Lanes, class Formula>
SHARDLIB_INLINE Range apply_to_blocks(std::type_identity<Pack<Lanes>> /*pack*/, Range columns,
                                      [[maybe_unused]] Formula formula) {
  if constexpr (holds_blocks<Pack<Lanes>>) {
    if (formula.from_dtype == DType::bfloat16 && formula.to.dtype == DType::bfloat16) {
      formula.from_dtype = formula.to.dtype = DType::bfloat16;  // now they are constants
      for (; columns.begin + block_size <= columns.end; columns.begin += block_size)
        formula.template apply<Pack<PairedLanes<Lanes>>>(columns.begin);
    } else {
      for (; columns.begin + block_size <= columns.end; columns.begin += block_size)
        formula.template apply<Pack<BlockLanes<Lanes>>>(columns.begin);
    }
  }
  return columns;
}

/// The bytes of a block, with fewer branches than `bytes_of`.
SHARDLIB_INLINE Index block_bytes(DType dtype) {
  return block_size * (dtype == DType::float32 ? 4 : 2);
}

/// The address of the block that starts at element `i`.
SHARDLIB_INLINE char* block_at(FloatArray array, Index i) {
  return static_cast<char*>(array.data) + i * (block_bytes(array.dtype) / block_size);
}

/// Asks for a later block of the row, or of the next, which a CPU is slow to find by itself.
template <class Pack>
SHARDLIB_INLINE void fetch_ahead([[maybe_unused]] FloatArray row, [[maybe_unused]] Index i) {
#ifndef __CUDA_ARCH__
  if constexpr (holds_blocks<Pack>) {
    constexpr Index lead = 4096;  // in bytes; `bench/run llama` chose it
    for (Index at = 0; at < block_bytes(row.dtype); at += uncached_line_bytes)
      __builtin_prefetch(block_at(row, i) + lead + at);
  }
#endif
}

/// Touches the pages that follow some columns of a row, where the next row will be written. Shared
/// memory has small pages, and uncached stores would otherwise wait for each one's address.
SHARDLIB_INLINE void touch_next_pages(FloatArray row, Range columns) {
  constexpr Index page = 1024;  // in elements, of at most 4 bytes
  for (Index i = 0; i < columns.end - columns.begin; i += page) prefetch(row, columns.end + i, 1);
}

SHARDLIB_INLINE void copy_block_uncached(FloatArray to, Index i, void const* from) {
  for (Index at = 0; at < block_bytes(to.dtype); at += uncached_line_bytes)
    copy_line_uncached(block_at(to, i) + at, static_cast<char const*>(from) + at);
}

/// Stores a pack, around the caches if it is a block and that is asked for.
template <class Pack>
SHARDLIB_INLINE void put_pack(Pack const& values, FloatArray to, Index i, bool is_uncached) {
  if constexpr (Pack::width == block_size) {
    if (is_uncached) {
      RowBlock block;
      values.store(FloatArray{block.values, to.dtype}, 0);
      return copy_block_uncached(to, i, block.values);
    }
  }
  values.store(to, i);
}

struct MoveRow {
  void* from;
  DType from_dtype;
  FloatArray to;
  bool is_weighted;
  float weight;
  bool is_uncached;

  [[nodiscard]] SHARDLIB_INLINE bool is_16_bit() const {
    return from_dtype != DType::float32 && to.is_16_bit();
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    FloatArray const row{from, from_dtype};
    fetch_ahead<Pack>(row, i);
    if (Pack::width == block_size && is_uncached && !is_weighted && from_dtype == to.dtype)
      return copy_block_uncached(to, i, block_at(row, i));
    Pack values = Pack::load(row, i);
    if (is_weighted) values = values * weight;
    put_pack(values, to, i, is_uncached);
  }
};

/// Writes some columns of a row to another, times the weight if there is one.
template <class Pack>
SHARDLIB_INLINE void move_row(Range columns, FloatArray from, FloatArray to, float const* weight,
                              bool is_uncached) {
  if (holds_blocks<Pack> && is_uncached) touch_next_pages(to, columns);
  MoveRow const move{from.data,         from.dtype,           to,
                     weight != nullptr, weight ? *weight : 1, is_uncached};
  apply_to<Pack>(apply_to_blocks(std::type_identity<Pack>{}, columns, move), move);
}

}  // namespace shardlib::detail
