#pragma once

#include <shardlib/tensor/cast.hpp>
#include <shardlib/tensor/copier.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace shardlib::detail {

/// The dimensions of a copy, in the order of the destination's memory, innermost first. Those of
/// one element are left out, and those that continue each other at both ends are merged.
class CopyAxes {
 public:
  CopyAxes(Piece const& to, Piece const& from) {
    for (int dim = to.box.sizes.ndim() - 1; dim >= 0; --dim) {
      if (to.box.sizes[dim] > 1) insert({to.box.sizes[dim], to.strides[dim], from.strides[dim]});
    }
    merge();
    // A plane that is contiguous in the source too keeps a transposing copy within the cache.
    for (std::size_t i = 2; i < count_; ++i) {
      if (axes_[i].from < std::min(axes_[0].from, axes_[1].from)) std::swap(axes_[1], axes_[i]);
    }
  }

  void for_each_plane(Piece const& to, Piece const& from,
                      Callback<void(PlaneCopy const&)> visit) const {
    Axis const columns = count_ > 0 ? axes_[0] : Axis{1, 1, 1};
    Axis const rows =
        count_ > 1 ? axes_[1] : Axis{1, columns.size * columns.to, columns.size * columns.from};
    Index planes = 1;
    for (std::size_t i = 2; i < count_; ++i) planes *= axes_[i].size;
    for (Index number = 0; number < planes; ++number) {
      PlaneCopy plane{{to.data, to.dtype, rows.to, columns.to},
                      {from.data, from.dtype, rows.from, columns.from},
                      rows.size,
                      columns.size};
      Index rest = number;
      for (std::size_t i = 2; i < count_; rest /= axes_[i++].size) {
        plane.to.data = advance(plane.to.data, rest % axes_[i].size * axes_[i].to, to.dtype);
        plane.from.data =
            advance(plane.from.data, rest % axes_[i].size * axes_[i].from, from.dtype);
      }
      visit(plane);
    }
  }

 private:
  struct Axis {
    Index size;
    /// The strides at the two ends.
    Index to;
    Index from;
  };

  void insert(Axis const& axis) {
    std::size_t at = count_++;
    for (; at > 0 && axes_[at - 1].to > axis.to; --at) axes_[at] = axes_[at - 1];
    axes_[at] = axis;
  }

  void merge() {
    std::size_t last = 0;
    for (std::size_t i = 1; i < count_; ++i) {
      Axis& inner = axes_[last];
      if (axes_[i].to == inner.to * inner.size && axes_[i].from == inner.from * inner.size) {
        inner.size *= axes_[i].size;
      } else {
        axes_[++last] = axes_[i];
      }
    }
    count_ = std::min(count_, last + 1);
  }

  std::array<Axis, Shape::max_dimensions> axes_{};
  std::size_t count_ = 0;
};

inline void for_each_plane(Piece const& whole_to, Piece const& whole_from,
                           Callback<void(PlaneCopy const&)> visit) {
  Piece const to = whole_to.within(whole_from.box);
  Piece const from = whole_from.within(to.box);
  if (to.box.numel() == 0 || (to.data == from.data && to.strides == from.strides)) return;
  CopyAxes{to, from}.for_each_plane(to, from, visit);
}

/// Cuts a plane into tiles of at most `most` elements, and at most `widest` columns.
inline void for_each_tile(PlaneCopy const& plane, Index most, Index widest,
                          Callback<void(PlaneCopy const&)> visit) {
  Index const width = std::min({plane.columns, widest, most});
  Index const height = most / width;
  for (Index row = 0; row < plane.rows; row += height) {
    for (Index column = 0; column < plane.columns; column += width) {
      PlaneCopy tile = plane;
      tile.to.data = plane.to.at(row, column);
      tile.from.data = plane.from.at(row, column);
      tile.rows = std::min(height, plane.rows - row);
      tile.columns = std::min(width, plane.columns - column);
      visit(tile);
    }
  }
}

inline bool has_contiguous_rows(PlaneCopy const& plane) {
  return plane.to.column_stride == 1 && plane.from.column_stride == 1;
}

/// @pre The dtypes are equal, and the rows are contiguous.
inline RowCopy rows_of(PlaneCopy const& plane) {
  DType const dtype = plane.to.dtype;
  return {plane.to.data,
          bytes_of(plane.to.row_stride, dtype),
          plane.from.data,
          bytes_of(plane.from.row_stride, dtype),
          bytes_of(plane.columns, dtype),
          static_cast<std::size_t>(plane.rows)};
}

template <std::size_t Bytes>
void copy_each_element(PlaneCopy const& tile) {
  constexpr auto size = static_cast<Index>(Bytes);
  Index const to_step = tile.to.column_stride * size;
  Index const from_step = tile.from.column_stride * size;
  Index const columns = tile.columns;
  for (Index row = 0; row < tile.rows; ++row) {
    auto* const out = static_cast<std::byte*>(tile.to.at(row, 0));
    auto const* const in = static_cast<std::byte const*>(tile.from.at(row, 0));
    for (Index i = 0; i < columns; ++i) std::memcpy(out + i * to_step, in + i * from_step, Bytes);
  }
}

/// A tile of so many elements stays in the first cache, at both ends and in between.
inline constexpr Index cached_tile_elements = 1024;
inline constexpr Index cached_tile_width = 32;

/// Columns that lie far apart in the source share a set of the cache, and would evict each other.
/// So those of a transposed tile are first read whole.
template <std::size_t Bytes>
void copy_tile(PlaneCopy const& tile) {
  if (tile.from.row_stride != 1 || tile.rows == 1) return copy_each_element<Bytes>(tile);
  alignas(64) std::array<std::byte, cached_tile_elements * Bytes> columns;
  Plane const dense{columns.data(), tile.from.dtype, 1, tile.rows};
  for (Index i = 0; i < tile.columns; ++i)
    std::memcpy(dense.at(0, i), tile.from.at(0, i), static_cast<std::size_t>(tile.rows) * Bytes);
  copy_each_element<Bytes>({tile.to, dense, tile.rows, tile.columns});
}

/// @pre The dtypes are equal.
inline void copy_bits_on_host(PlaneCopy const& plane, Reuse reuse) {
  // Uncached stores are slow unless they fill whole cache lines.
  constexpr std::size_t least_uncached_row = 256;
  if (has_contiguous_rows(plane)) {
    RowCopy const rows = rows_of(plane);
    if (reuse == Reuse::late && rows.row_bytes >= least_uncached_row)
      return copy_rows_uncached(rows);
    return Cpu::copy_rows(rows, {});
  }
  constexpr std::array by_size{copy_tile<1>, copy_tile<2>, copy_tile<4>, copy_tile<8>};
  for_each_tile(plane, cached_tile_elements, plane.rows == 1 ? plane.columns : cached_tile_width,
                *by_size[static_cast<std::size_t>(std::countr_zero(size_of(plane.to.dtype)))]);
}

/// A conversion asks for its input about this far ahead (`bench/run transfer`).
inline constexpr Index prefetched_elements = 768;

/// Long rows are converted where they lie. Any other plane is gathered into the first cache, a tile
/// at a time, so that it gets the vector kernel too.
inline void copy_plane_on_host(PlaneCopy const& plane, Reuse reuse) {
  if (plane.to.dtype == plane.from.dtype) return copy_bits_on_host(plane, reuse);
  if (has_contiguous_rows(plane) && (plane.columns > cached_tile_width || plane.rows == 1)) {
    Index const rows_ahead = ceil_div(prefetched_elements, plane.columns);
    for (Index row = 0; row < plane.rows; ++row) {
      cast(plane.from.at(row, 0), plane.from.dtype, plane.to.at(row, 0), plane.to.dtype,
           plane.columns, plane.from.at(std::min(row + rows_ahead, plane.rows - 1), 0));
    }
    return;
  }
  for_each_tile(plane, cached_tile_elements, cached_tile_width, [&](PlaneCopy const& tile) {
    alignas(64) std::array<std::uint64_t, cached_tile_elements> before;
    alignas(64) std::array<std::uint64_t, cached_tile_elements> after;
    Plane const in{before.data(), tile.from.dtype, tile.columns, 1};
    Plane const out{after.data(), tile.to.dtype, tile.columns, 1};
    copy_bits_on_host({in, tile.from, tile.rows, tile.columns}, Reuse::soon);
    cast(in.data, in.dtype, out.data, out.dtype, tile.rows * tile.columns);
    copy_bits_on_host({tile.to, out, tile.rows, tile.columns}, Reuse::soon);
  });
}

SHARDLIB_BODY void copy_on_host(Piece const& to, Piece const& from, Reuse reuse) {
  for_each_plane(to, from, [&](PlaneCopy const& plane) { copy_plane_on_host(plane, reuse); });
}

SHARDLIB_BODY Piece Copier::located(Piece piece) const {
  if (piece.memory == Memory::host && group_.is_on_device(piece.data))
    piece.memory = Memory::device;
  return piece;
}

SHARDLIB_BODY void Copier::copy(Piece const& to, Piece const& from, NativeStream stream,
                                Reuse reuse) {
  if (group_.memory() != Memory::device) return copy_on_host(to, from, reuse);
  copy_on_gpu(located(to), located(from), stream, reuse);
}

SHARDLIB_BODY void Copier::copy_on_gpu(Piece const& to, Piece const& from, NativeStream stream,
                                       Reuse reuse) {
  if (to.memory != Memory::device && from.memory != Memory::device) {
    group_.synchronize(stream);  // CUDA's own copy would wait too, but with no deadline
    return copy_on_host(to, from, reuse);
  }
  bool const is_pageable = to.memory == Memory::host || from.memory == Memory::host;
  bool const keeps_bits = to.dtype == from.dtype;
  bool const has_kernel =
      kernel_ != nullptr && !is_pageable &&
      (keeps_bits || (is_training_dtype(to.dtype) && is_training_dtype(from.dtype)));
  // A tile and its converted form share a buffer.
  std::size_t const tile_elements = buffer_bytes_ / (size_of(to.dtype) + size_of(from.dtype));
  tiles_.clear();
  for_each_plane(to, from, [&](PlaneCopy const& plane) {
    Plane const& in = plane.from;
    bool const is_in_order = keeps_bits && !is_pageable && in.column_stride > 0 &&
                             in.row_stride > (plane.columns - 1) * in.column_stride;
    if (is_in_order && (has_contiguous_rows(plane) || !has_kernel))
      return copy_by_engine(plane, stream);
    if (has_kernel) return kernel_(plane, stream);
    // A tile that is transposed needs long runs at both ends.
    constexpr Index transposed_width = 1024;
    for_each_tile(plane, std::max<Index>(static_cast<Index>(tile_elements), 1),
                  plane.rows == 1 || in.column_stride == 1 ? plane.columns : transposed_width,
                  [&](PlaneCopy const& tile) { tiles_.push_back({tile}); });
  });
  if (!tiles_.empty()) copy_tiles_through_host(to.memory, from.memory, stream);
}

SHARDLIB_BODY void Copier::read(Box const& box, std::span<Piece const> pieces, DType dtype,
                                Index window, Callback<void(Range, void const*)> consume) {
  Index const count = box.numel();
  if (count == 0) return;
  Piece const first = located(pieces.front());
  bool const is_in_place = first.box == box && first.dtype == dtype &&
                           first.memory != Memory::device && first.is_contiguous();
  auto const fetch = [&](Index number) -> void const* {
    Range const run = chunk(count, window, number);
    if (run.empty()) return nullptr;
    if (is_in_place) return advance(first.data, run.begin, dtype);
    void* const values = windows_.next(bytes_of(run.size(), dtype), group_.stream());
    for (Piece const& staged : pieces_of_part({box, values, dtype, windows_.memory()}, run)) {
      for (Piece const& piece : pieces) copy(staged, piece, group_.stream());
    }
    return values;
  };
  void const* values = nullptr;
  for (Index number = 0; number * window < count; ++number) {
    if (values == nullptr) values = fetch(number);
    group_.synchronize();
    void const* const next = windows_.are_pinned() ? fetch(number + 1) : nullptr;
    consume(chunk(count, window, number), std::exchange(values, next));
  }
}

SHARDLIB_BODY void Copier::copy_by_engine(PlaneCopy const& plane, NativeStream stream) const {
  if (has_contiguous_rows(plane) && plane.from.row_stride >= plane.columns)
    return group_.copy_rows(rows_of(plane), stream);
  for (Index row = 0; row < plane.rows; ++row) {
    auto const as_column = [&](Plane const& end) {
      return Plane{end.at(row, 0), end.dtype, end.column_stride, 1};
    };
    group_.copy_rows(rows_of({as_column(plane.to), as_column(plane.from), plane.columns, 1}),
                     stream);
  }
}

SHARDLIB_BODY Plane Copier::download(PlaneCopy const& tile, void* buffer,
                                     NativeStream stream) const {
  // The copy engine needs the order of the device's memory, and cannot repeat a value.
  Plane const& in = tile.from;
  Index const rows = in.row_stride == 0 ? 1 : tile.rows;
  Index const columns = in.column_stride == 0 ? 1 : tile.columns;
  bool const is_by_columns = columns == 1 || (rows > 1 && in.row_stride < in.column_stride);
  Index const inner = is_by_columns ? rows : columns;
  Index const step = is_by_columns ? in.row_stride : in.column_stride;
  Index const pitch = is_by_columns ? in.column_stride : in.row_stride;
  copy_by_engine({{buffer, in.dtype, inner, 1},
                  {in.data, in.dtype, pitch, inner == 1 ? 1 : step},
                  rows * columns / inner,
                  inner},
                 stream);
  auto const stride = [&](Index count, bool is_inner) {
    return count == 1 ? 0 : is_inner ? 1 : inner;
  };
  return {buffer, in.dtype, stride(rows, is_by_columns), stride(columns, !is_by_columns)};
}

// While the host works on one tile, the last one goes to the GPU and the next one comes from there.
SHARDLIB_BODY void Copier::copy_tiles_through_host(Memory to, Memory from, NativeStream stream) {
  auto const begin = [&](std::size_t number) {
    if (number >= tiles_.size()) return;
    PlaneCopy const& whole = tiles_[number].whole;
    PlaneCopy& on_host = tiles_[number].on_host;
    auto const bytes_at = [&](Memory end, DType dtype) {
      return end == Memory::device ? bytes_of(whole.rows * whole.columns, dtype) : 0;
    };
    std::size_t const in_bytes = round_up(bytes_at(from, whole.from.dtype), sizeof(std::uint64_t));
    std::byte* const buffer = tile_buffers_.next(in_bytes + bytes_at(to, whole.to.dtype), stream);
    if (from == Memory::device) on_host.from = download(whole, buffer, stream);
    if (to == Memory::device) on_host.to = {buffer + in_bytes, whole.to.dtype, whole.columns, 1};
  };
  // Only the group's stream is sure to outlive this call, so only there may an upload outlast it.
  bool const is_own_stream = stream == group_.stream();
  if (!is_own_stream && std::exchange(is_uploading_, false)) group_.synchronize();
  begin(0);
  if (from != Memory::host) group_.synchronize(stream);
  for (std::size_t number = 0; number < tiles_.size(); ++number) {
    auto const& [whole, on_host] = tiles_[number];
    if (from == Memory::device) begin(number + 1);
    copy_plane_on_host(on_host, Reuse::soon);
    group_.synchronize(stream);
    if (from != Memory::device) begin(number + 1);
    if (to == Memory::device)
      copy_by_engine({whole.to, on_host.to, whole.rows, whole.columns}, stream);
  }
  if (!is_own_stream) group_.synchronize(stream);
  is_uploading_ = is_own_stream && to == Memory::device;
}

}  // namespace shardlib::detail
