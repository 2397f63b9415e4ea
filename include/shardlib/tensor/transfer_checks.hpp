#pragma once

#include <shardlib/tensor/cast.hpp>
#include <shardlib/tensor/catalogue.hpp>
#include <shardlib/tensor/holdings.hpp>

#include <algorithm>
#include <set>

// What one rank refuses of the ends of a transfer. None of it communicates.

namespace shardlib::detail {

/// The addresses that a piece covers.
struct Footprint {
  /// @pre The piece has elements.
  explicit Footprint(Piece const& piece)
      : begin{reinterpret_cast<std::uintptr_t>(piece.data)}, end{begin + size_of(piece.dtype)} {
    std::vector<std::pair<std::size_t, std::size_t>> axes;
    for (int dim = 0; dim < piece.strides.ndim(); ++dim) {
      if (piece.box.sizes[dim] > 1)
        axes.emplace_back(bytes_of(piece.strides[dim], piece.dtype), piece.box.sizes[dim]);
    }
    std::ranges::sort(axes);
    for (auto const& [stride, size] : axes) {
      pitch = stride;
      row_bytes = end - begin;
      repeats |= pitch < row_bytes;
      end += pitch * (size - 1);
    }
  }

  /// It knows that the rows of two parts of one wide array lie between each other.
  [[nodiscard]] bool may_meet(Footprint const& other) const {
    if (end <= other.begin || other.end <= begin) return false;
    if (pitch == 0 || pitch != other.pitch) return true;
    std::size_t const lead = (other.begin % pitch + pitch - begin % pitch) % pitch;
    return lead < row_bytes || lead + other.row_bytes > pitch;
  }

  std::uintptr_t begin;
  std::uintptr_t end;
  /// Its largest stride in bytes, and the bytes that it covers at each such step.
  std::size_t pitch = 0;
  std::size_t row_bytes = 0;
  /// Two of its elements may lie at one address.
  bool repeats = false;
};

/// An optimizer's count of a tensor's updates is the one such tensor that a view can merge.
inline void refuse_merged_counts(HeldTensor const& tensor) {
  if (tensor.shape.ndim() > 0 || is_floating(tensor.dtype)) return;
  throw UsageError("a transfer would make several counts into the one ", quote(tensor.name),
                   ", and cannot check that they are equal. Move an optimizer between fused and ",
                   "separate tensors with `load_state_dict`, which can.");
}

inline void require_valid_piece(HeldTensor const& tensor, Piece const& piece, Memory reach,
                                bool is_written) {
  bool is_valid = piece.box.fits_in(tensor.shape) && piece.dtype == tensor.dtype &&
                  piece.strides.ndim() == tensor.shape.ndim();
  if (is_valid && piece.box.numel() > 0) {
    is_valid = piece.data != nullptr &&
               std::ranges::all_of(piece.strides, [](Index stride) { return stride >= 0; }) &&
               !(is_written && Footprint{piece}.repeats);
  }
  if (!is_valid) {
    throw ShapeError(quote(tensor.name), " is ", tensor.dtype, ' ', tensor.shape,
                     ", but has the piece ", piece.dtype, ' ', piece.box, " with the strides ",
                     piece.strides, ". Give each piece that dtype, a box inside the tensor, ",
                     "memory, and strides that give each element a place of its own.");
  }
  if (piece.memory == Memory::device && reach != Memory::device)
    throw UsageError(quote(tensor.name), " is on a GPU. Make the transfer on a group of GPUs.");
}

inline void require_valid_end(Holdings const& end, Memory reach, bool is_written) {
  std::set<std::string_view> names;
  auto const claim = [&](std::string const& name) {
    if (names.insert(name).second) return;
    throw UsageError("two tensors at one end of a transfer are called ", quote(name),
                     ". Give each its own name.");
  };
  for (HeldTensor const& tensor : end.tensors) {
    claim(tensor.name);
    std::ranges::for_each(tensor.aliases, claim);
    for (Piece const& piece : tensor.pieces) require_valid_piece(tensor, piece, reach, is_written);
    for (Box const& box : tensor.zeros)
      require_valid_piece(tensor, zeros_in(box, tensor.dtype), reach, false);
  }
}

/// The destination's tensor, under the name that the source has for it.
inline HeldTensor matched(HeldTensor tensor, Catalogue const& offered) {
  std::vector<std::string> names = std::exchange(tensor.aliases, {});
  names.insert(names.begin(), tensor.name);
  std::erase_if(names, [&](std::string const& name) { return offered.find(name) == nullptr; });
  if (names.empty()) {
    throw UsageError("no rank offers ", quote(tensor.name), " to a transfer",
                     offered.names().empty() ? ", or anything else"
                                             : concat(", whose source has names such as ",
                                                      quote(offered.names().front())),
                     ". Give both ends the same names, or leave it out.");
  }
  Catalogue::Entry const& source = *offered.find(names.front());
  for (std::string const& name : names) {
    if (offered.find(name)->tensor == source.tensor) continue;
    refuse_merged_counts(tensor);
    throw UsageError(quote(names.front()), " and ", quote(name), " are one tensor in a transfer's ",
                     "destination, but two in its source. Tie them at both ends, or at neither.");
  }
  if (source.shape != tensor.shape) {
    throw ShapeError(quote(tensor.name), " has the shape ", source.shape,
                     " in a transfer's source, but ", tensor.shape,
                     " in its destination. Make them equal, or map one with a view.");
  }
  if (!can_cast(source.dtype, tensor.dtype)) {
    throw UsageError("a transfer cannot turn ", quote(tensor.name), " from ", source.dtype,
                     " into ", tensor.dtype, ". ", casting_rule, ": give both ends one dtype.");
  }
  tensor.name = names.front();
  return tensor;
}

/// Throws if a run could overwrite what it has yet to read. A piece may stay just where it is.
inline void require_apart(std::span<HeldTensor const> from, std::span<HeldTensor const> to) {
  std::vector<Footprint> read;
  for (HeldTensor const& tensor : from) {
    for (Piece const& piece : tensor.pieces) {
      if (piece.box.numel() > 0) read.emplace_back(piece);
    }
  }
  std::ranges::sort(read, {}, &Footprint::begin);
  // For each of those, the farthest end of it and of all before it.
  std::vector<std::uintptr_t> reach;
  reach.reserve(read.size());
  for (Footprint const& each : read)
    reach.push_back(reach.empty() ? each.end : std::max(reach.back(), each.end));
  for (std::size_t i = 0; i < to.size(); ++i) {
    for (Piece const& piece : to[i].pieces) {
      auto const is_same = [&](Piece const& other) {
        return other.data == piece.data && other.box == piece.box &&
               other.strides == piece.strides && other.dtype == piece.dtype;
      };
      if (piece.box.numel() == 0 || std::ranges::any_of(from[i].pieces, is_same)) continue;
      Footprint const written{piece};
      auto near = read.begin() + (std::ranges::upper_bound(reach, written.begin) - reach.begin());
      for (; near != read.end() && near->begin < written.end; ++near) {
        if (!written.may_meet(*near)) continue;
        throw UsageError("a transfer would write ", quote(to[i].name),
                         " over memory that it reads. Give the destination memory of its own.");
      }
    }
  }
}

/// Throws unless each source is between two steps, and lies where it did when it was listed.
inline void require_ready(std::span<HeldSource const> sources) {
  auto const is_same = [](Shard const& a, Shard const& b) {
    return a.tensor == b.tensor && a.data == b.data && a.box == b.box && a.part == b.part;
  };
  for (HeldSource const& held : sources) {
    if (!std::ranges::equal(held.shards, held.source.shards(), is_same)) {
      throw UsageError("a tensor of this transfer has been resharded, moved or replaced since the ",
                       "transfer was made. Make the transfer again.");
    }
    if (!held.source.has_pending_gradients()) continue;
    throw UsageError("cannot run a transfer between a model's backward pass and the end of its ",
                     "step. Call `step` or `discard` for each of its optimizers first.");
  }
}

}  // namespace shardlib::detail
