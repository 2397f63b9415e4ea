#pragma once

#include <shardlib/checkpoint/listed_tensor.hpp>
#include <shardlib/core/box_geometry.hpp>

#include <algorithm>
#include <numeric>

namespace shardlib {
namespace detail {

SHARDLIB_BODY std::vector<int> axes_of(Shape const& shape) {
  std::vector<int> axes(static_cast<std::size_t>(shape.ndim()));
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

SHARDLIB_BODY ListedTensor listed(HeldTensor tensor) {
  Box const whole = Box::whole(tensor.shape);
  Origin::Part part{.name = tensor.name,
                    .box = whole,
                    .place = whole,
                    .axes = axes_of(tensor.shape),
                    .memory = {UINTPTR_MAX, 0}};
  for (Piece const& piece : tensor.pieces) {
    auto const first = reinterpret_cast<std::uintptr_t>(piece.data);
    part.memory = {std::min(part.memory.first, first),
                   std::max(part.memory.second, first + bytes_of(reach_of(piece), piece.dtype))};
  }
  tensor.aliases.insert(tensor.aliases.begin(), std::move(tensor.name));
  return {.names = std::move(tensor.aliases),
          .shape = tensor.shape,
          .dtype = tensor.dtype,
          .pieces = std::move(tensor.pieces),
          .origin = {{std::move(part)}}};
}

SHARDLIB_BODY HeldTensor to_read(ListedTensor const& tensor, int rank) {
  HeldTensor held{tensor.name(), tensor.shape, tensor.dtype, tensor.pieces, tensor.info().aliases};
  if (rank != 0) return held;
  for (Box const& box : tensor.origin.zeros) held.pieces.push_back(zeros_in(box, tensor.dtype));
  return held;
}

SHARDLIB_BODY Shape const& mapped_shape(ListedTensor const& tensor) {
  auto const& pattern = tensor.origin.pattern;
  return tensor.origin.is_count && pattern ? pattern->owner_shape : tensor.shape;
}

/// What follows a tensor takes the same steps, and so can still find it afterwards.
inline void note_step(Origin& origin, std::string const& step, Shape const& shape) {
  origin.identity.steps += step;
  if (!origin.pattern) return;
  origin.pattern->owner.steps += step;
  origin.pattern->owner_shape = shape;
}

SHARDLIB_BODY void reframe(ListedTensor& tensor, int dim, Range range) {
  Box frame = Box::whole(mapped_shape(tensor));
  frame.offsets[dim] = range.begin;
  frame.sizes[dim] = range.size();
  Origin& origin = tensor.origin;
  note_step(origin, concat(dim, range), frame.sizes);
  if (stands_for_owner(tensor)) return;

  tensor.shape = frame.sizes;
  for (Piece& piece : tensor.pieces) {
    piece = piece.within(frame);
    piece.box = relative_to(piece.box, frame);
  }
  std::erase_if(tensor.pieces, [](Piece const& piece) { return piece.box.numel() == 0; });
  for (Box& box : origin.zeros) box = relative_to(intersection(box, frame), frame);
  std::erase_if(origin.zeros, [](Box const& box) { return box.numel() == 0; });
  // The part of an empty tensor stays, so that a load still counts that tensor as written.
  std::erase_if(origin.parts, [&](Origin::Part const& part) {
    return part.box.numel() > 0 && intersection(part.place, frame).numel() == 0;
  });
  for (Origin::Part& part : origin.parts) {
    Box const kept = intersection(part.place, frame);
    if (int const axis = part.axes[static_cast<std::size_t>(dim)];
        axis >= 0 && part.box.numel() > 0) {
      part.box.offsets[axis] += kept.offsets[dim] - part.place.offsets[dim];
      part.box.sizes[axis] = kept.sizes[dim];
    }
    part.place = relative_to(kept, frame);
  }
}

inline Shape permuted(Shape const& shape, std::span<int const> axes, Index added) {
  Shape result = Shape::origin(static_cast<int>(axes.size()));
  for (int dim = 0; int const axis : axes) result[dim++] = axis < 0 ? added : shape[axis];
  return result;
}

SHARDLIB_BODY void permute(ListedTensor& tensor, std::span<int const> axes) {
  Shape const shape = permuted(mapped_shape(tensor), axes, 1);
  note_step(tensor.origin, concat('(', join(axes), ')'), shape);
  if (stands_for_owner(tensor)) return;

  auto const permute_box = [&](Box& box) {
    box = {permuted(box.offsets, axes, 0), permuted(box.sizes, axes, 1)};
  };
  tensor.shape = shape;
  for (Piece& piece : tensor.pieces) {
    permute_box(piece.box);
    piece.strides = permuted(piece.strides, axes, piece.box.numel());
  }
  std::ranges::for_each(tensor.origin.zeros, permute_box);
  for (Origin::Part& part : tensor.origin.parts) {
    permute_box(part.place);
    std::vector<int> const before = std::exchange(part.axes, {});
    for (int const axis : axes)
      part.axes.push_back(axis < 0 ? -1 : before[static_cast<std::size_t>(axis)]);
  }
}

SHARDLIB_BODY void overlay(ListedTensor& tensor, ListedTensor const& other) {
  for (Piece piece : other.pieces) {
    piece.primary = piece.primary && !stands_for_owner(tensor);
    tensor.pieces.push_back(piece);
  }
  tensor.keeps_dtype |= other.keeps_dtype;
  Origin& origin = tensor.origin;
  origin.parts.insert(origin.parts.end(), other.origin.parts.begin(), other.origin.parts.end());
  origin.zeros.insert(origin.zeros.end(), other.origin.zeros.begin(), other.origin.zeros.end());
  for (auto const& padding : other.origin.padding) {
    if (std::ranges::count(origin.padding, padding) == 0) origin.padding.push_back(padding);
  }
}

SHARDLIB_BODY void require_mappable(ListedTensor const& tensor, std::string_view refusal) {
  if (tensor.per_rank)
    throw UsageError(refusal, "it is per rank. Keep it outside of the mapped state.");
}

}  // namespace detail

SHARDLIB_BODY ListedTensor ListedTensor::slice(int dim, Range range, std::string new_name) const {
  std::string const refusal = detail::concat("cannot take ", range, " of dimension ", dim, " of ",
                                             detail::quote(name()), " of shape ", shape, ": ");
  detail::require_mappable(*this, refusal);
  if (dim < 0 || dim >= shape.ndim() || range.begin < 0 || range.size() < 0 ||
      range.end > shape[dim])
    throw ShapeError(refusal, "that is outside of it. Ask for a range that it has.");
  ListedTensor cut = *this;
  cut.names = {std::move(new_name)};
  cut.origin.pattern.reset();
  cut.origin.plain_names.clear();
  detail::reframe(cut, dim, range);
  return cut;
}

}  // namespace shardlib
