#pragma once

#include <shardlib/checkpoint/disk/file_set.hpp>
#include <shardlib/checkpoint/disk/stored_tiles.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/core/box_index.hpp>

#include <algorithm>
#include <array>
#include <numeric>

namespace shardlib::detail {

/// One more call costs about as much as so many more bytes, so a shorter gap is read through.
inline constexpr Index read_call_bytes = 12 << 10;

/// @pre There is a box.
inline Box bounds_of(std::span<Box const> boxes) {
  Box bounds = boxes.front();
  for (Box const& box : boxes.subspan(1)) {
    for (int dim = 0; dim < box.sizes.ndim(); ++dim) {
      Index const end = std::max(extent_of(bounds, dim).end, extent_of(box, dim).end);
      bounds.offsets[dim] = std::min(bounds.offsets[dim], box.offsets[dim]);
      bounds.sizes[dim] = end - bounds.offsets[dim];
    }
  }
  return bounds;
}

class TileReader {
 public:
  TileReader(File const& file, StoredPiece const& stored, TileRequest const& request,
             TileSink const& sink, std::vector<std::uint64_t>& buffer)
      : file_{&file},
        stored_{&stored},
        dtype_{stored_as(stored).dtype},
        request_{&request},
        sink_{&sink},
        buffer_{&buffer},
        order_(static_cast<std::size_t>(stored.strides.ndim())) {
    std::iota(order_.begin(), order_.end(), 0);
    std::erase_if(order_, [&](int dim) { return stored.strides[dim] == 0; });
    std::ranges::sort(order_, {}, [&](int dim) { return stored.strides[dim]; });
  }

  /// Passes once over the chunks, and reads those that a box meets.
  /// @pre The piece is row-major, as all that have checksums are.
  void read_checked() {
    Box const& whole = stored_->box;
    auto const length = static_cast<Index>(checksum_chunk_bytes / size_of(dtype_));
    BoxIndex const wanted{request_->boxes};
    auto const is_needed = [&](Index number) {
      return std::ranges::any_of(boxes_of_part(whole, chunk(whole.numel(), length, number)),
                                 [&](Box const& box) { return !wanted.meeting(box).empty(); });
    };
    Box const bounds = relative_to(bounds_of(request_->boxes), whole);
    Index const last = bounds.global_index(whole.sizes, bounds.numel() - 1) / length;
    Index const most = std::max<Index>(request_->most_elements / length, 1);
    for (Index begin = bounds.global_index(whole.sizes, 0) / length; begin <= last;) {
      Index end = begin;
      while (end <= last && end - begin < most && is_needed(end)) ++end;
      if (end > begin) read_chunks({begin * length, std::min(end * length, whole.numel())}, length);
      begin = std::max(end, begin + 1);
    }
  }

  /// Without checksums, any bytes can be read alone. This halves the work until a tile fits.
  void read_unchecked() {
    std::vector<Box> boxes = request_->boxes;
    std::ranges::sort(boxes, {}, [&](Box const& box) { return first_element_of(box); });
    cover(boxes);
  }

 private:
  /// How a box is read: as runs of the file, all of one length, which are laid end to end.
  struct Runs {
    Index length = 1;
    Index count = 1;
    /// How many dimensions of `order_` lie within a run. The others step from run to run.
    std::size_t inner_dims = 0;
    /// The box's strides in the memory that it is read into.
    Shape strides;

    [[nodiscard]] Index elements() const { return capped_product(length, count); }
  };

  /// A box whose strides overlap may have more runs than an `Index` counts. It is never read whole.
  static Index capped_product(Index a, Index b) {
    return a > Shape::max_elements / b ? Shape::max_elements : a * b;
  }

  [[nodiscard]] Runs runs_of(Box const& box) const {
    Index const longest_gap = read_call_bytes / static_cast<Index>(size_of(dtype_));
    Runs runs{.strides = stored_->strides};
    for (int const dim : order_) {
      Index const size = box.sizes[dim];
      if (runs.count == 1 && (size == 1 || runs.strides[dim] - runs.length < longest_gap)) {
        runs.length += (size - 1) * runs.strides[dim];
        ++runs.inner_dims;
      } else {
        runs.strides[dim] = runs.elements();
        runs.count = capped_product(runs.count, size);
      }
    }
    return runs;
  }

  /// The bytes that reading a box takes, with each call counted as bytes too.
  [[nodiscard]] double cost_of(Box const& box) const {
    Runs const runs = runs_of(box);
    return static_cast<double>(runs.count) *
           static_cast<double>(bytes_of(runs.length, dtype_) + std::size_t{read_call_bytes});
  }

  [[nodiscard]] Index first_element_of(Box const& box) const {
    Shape const corner = relative_to(box, stored_->box).offsets;
    return std::inner_product(corner.begin(), corner.end(), stored_->strides.begin(), Index{0});
  }

  void cover(std::span<Box const> boxes) {
    if (boxes.empty()) return;
    Box const bounds = bounds_of(boxes);
    Runs const runs = runs_of(bounds);
    Piece tile{bounds, nullptr, dtype_, Memory::host, true, runs.strides};
    if (runs.elements() == bounds.numel()) tile.data = sink_->place_of(tile);
    if (tile.data != nullptr) return read_runs(bounds, runs, tile.data);

    double apart = 0;
    for (Box const& box : boxes) apart += cost_of(box);
    if (boxes.size() > 1 && apart < cost_of(bounds)) {
      cover(boxes.first(boxes.size() / 2));
      cover(boxes.subspan(boxes.size() / 2));
    } else if (runs.elements() > request_->most_elements) {
      for (Box const& half : halves_of(bounds, dim_to_cut(bounds))) {
        std::vector<Box> parts;
        for (Box const& box : boxes) {
          if (Box const part = intersection(box, half); part.numel() > 0) parts.push_back(part);
        }
        cover(parts);
      }
    } else {
      tile.data = room_for(runs.elements());
      read_runs(bounds, runs, tile.data);
      sink_->take(tile);
    }
  }

  static std::array<Box, 2> halves_of(Box const& box, int dim) {
    std::array<Box, 2> halves{box, box};
    halves[0].sizes[dim] /= 2;
    halves[1].offsets[dim] += halves[0].sizes[dim];
    halves[1].sizes[dim] -= halves[0].sizes[dim];
    return halves;
  }

  /// The file's outermost dimension, which keeps reads long. But if that would leave a transposed
  /// tile too few rows, it is the next one, for as long as the reads get little dearer.
  [[nodiscard]] int dim_to_cut(Box const& box) const {
    auto const can_cut = [&](int dim) { return box.sizes[dim] > 1; };
    auto const outer = std::find_if(order_.rbegin(), order_.rend(), can_cut);
    auto const next = std::find_if(outer + 1, order_.rend(), can_cut);
    bool const keeps_rows = *outer == request_->inner_dim && next != order_.rend() &&
                            box.sizes[*outer] < 2 * transposed_tile_rows &&
                            2 * cost_of(halves_of(box, *next)[1]) < 1.5 * cost_of(box);
    return keeps_rows ? *next : *outer;
  }

  void read_runs(Box const& box, Runs const& runs, void* out) const {
    Index const first = first_element_of(box);
    for (Index number = 0; number < runs.count; ++number) {
      Index element = first;
      Index rest = number;
      for (int const dim : std::span{order_}.subspan(runs.inner_dims)) {
        element += rest % box.sizes[dim] * stored_->strides[dim];
        rest /= box.sizes[dim];
      }
      read({element, element + runs.length}, advance(out, number * runs.length, dtype_));
    }
  }

  void read_chunks(Range elements, Index chunk_length) {
    void* const place = place_of(elements);
    void* const out = place != nullptr ? place : room_for(elements.size());
    for (Index at = elements.begin; at < elements.end; at += chunk_length) {
      Range const one{at, std::min(at + chunk_length, elements.end)};
      void* const data = advance(out, at - elements.begin, dtype_);
      read(one, data);
      require_checksum(at / chunk_length, one, data);
    }
    if (place != nullptr) return;
    for (Piece const& tile : pieces_of_part({stored_->box, out, dtype_}, elements))
      sink_->take(tile);
  }

  /// Memory that wants these row-major elements end to end, or null.
  [[nodiscard]] void* place_of(Range elements) const {
    void* first = nullptr;
    void* next = nullptr;
    for (Box const& box : boxes_of_part(stored_->box, elements)) {
      void* const place = sink_->place_of({box, nullptr, dtype_});
      if (place == nullptr || (next != nullptr && place != next)) return nullptr;
      if (first == nullptr) first = place;
      next = advance(place, box.numel(), dtype_);
    }
    return first;
  }

  void require_checksum(Index number, Range elements, void const* data) const {
    std::size_t const bytes = bytes_of(elements.size(), dtype_);
    if (stored_->checksums.compare(static_cast<std::size_t>(number) * checksum_digits,
                                   checksum_digits, checksum_of(data, bytes)) == 0)
      return;
    std::uint64_t const offset = offset_of(*stored_, elements.begin, dtype_);
    throw FileError(quote(stored_->name), " in ", quote_path(file_->path()),
                    " is damaged: the checksum of bytes ", offset, " to ", offset + bytes,
                    " does not match. Restore the file, or use an earlier checkpoint.");
  }

  void read(Range elements, void* out) const {
    if (!file_->try_read(offset_of(*stored_, elements.begin, dtype_), out,
                         bytes_of(elements.size(), dtype_)))
      refuse_cut_file(*file_, *stored_);
  }

  void* room_for(Index elements) {
    std::size_t const words = ceil_div(bytes_of(elements, dtype_), sizeof(std::uint64_t));
    if (buffer_->size() < words) {
      *buffer_ = std::vector<std::uint64_t>{};  // the old one goes first, to keep to the budget
      buffer_->resize(words);
    }
    return buffer_->data();
  }

  File const* file_;
  StoredPiece const* stored_;
  DType dtype_;
  TileRequest const* request_;
  TileSink const* sink_;
  std::vector<std::uint64_t>* buffer_;
  /// The dimensions in the file's order, innermost first, but for those that only repeat a value.
  std::vector<int> order_;
};

SHARDLIB_BODY void read_tiles(File const& file, StoredPiece const& stored,
                              TileRequest const& request, TileSink const& sink,
                              std::vector<std::uint64_t>& buffer) {
  TileReader reader{file, stored, request, sink, buffer};
  if (stored.checksums.empty()) return reader.read_unchecked();
  reader.read_checked();
}

}  // namespace shardlib::detail
