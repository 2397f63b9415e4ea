#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/parallel/grain_tree.hpp>
#include <shardlib/parallel/redistribution.hpp>

#include <charconv>
#include <optional>

namespace shardlib {
namespace detail {

SHARDLIB_BODY void require_held(std::string_view what, Argument const& array, Shape const& shape,
                                ActivationLayout layout, int rank, int ranks, int grains) {
  Box const held = layout.box(shape, rank, ranks, grains);
  if (array.count == held.numel()) return;
  throw ShapeError("the ", what, " of a redistribution has ", array.count, " elements, but needs ",
                   held.numel(), ": rank ", rank, " of ", ranks, " holds ", held, " of the shape ",
                   shape, '.');
}

/// Where the output starts when a move is made in place, counted from the input's start.
SHARDLIB_BODY std::optional<Index> offset_in_place(Redistribution const& move, int rank, int ranks,
                                                   int grains) {
  bool const was_split = move.from.kind == ActivationLayout::Kind::split;
  bool const is_split = move.to.kind == ActivationLayout::Kind::split;
  if (ranks == 1 || move.from == move.to || (!was_split && !is_split)) return 0;
  Cut const cut{move.shape, is_split ? move.to.dim : move.from.dim, grains};
  if ((was_split && is_split) || !cut.has_runs()) return std::nullopt;
  return is_split ? cut.start(rank, ranks) : -cut.start(rank, ranks);
}

SHARDLIB_BODY void check_input(Redistribution const& move, Argument const& in, Argument const& out,
                               int rank, int ranks, int grains) {
  require_held("input", in, move.shape, move.from, rank, ranks, grains);
  require_held("output", out, move.shape, move.to, rank, ranks, grains);
  bool const only_copies = in.dtype == out.dtype && !move.accumulate;
  if (move.from != layout::partial && !only_copies) {
    throw UsageError(
        "only a redistribution from layout::partial makes a sum, and so can accumulate or change "
        "the dtype. Give this one an output of ",
        in.dtype, " to overwrite.");
  }
  if (!overlap(in, out)) return;
  std::optional<Index> const offset = offset_in_place(move, rank, ranks, grains);
  std::ptrdiff_t const distance =
      static_cast<std::byte*>(out.data) - static_cast<std::byte*>(in.data);
  if (only_copies && offset && distance == *offset * static_cast<Index>(size_of(in.dtype))) return;
  throw UsageError(
      "the input and the output of a redistribution overlap. Keep them apart, or work in place: in "
      "one dtype, without accumulating, and with a share of the outermost dimension lying where it "
      "belongs in the whole.");
}

SHARDLIB_BODY void check_redistribution(Redistribution const& move, GrainArguments const& inputs,
                                        Argument const& out, int rank, int ranks, int grains) {
  if (grains > 0 && move.to == layout::partial) {
    throw UsageError(
        "under grains nothing moves to layout::partial, since only the engine can make each "
        "grain's addend. Move to layout::replicated or to a split.");
  }
  if (grains > 0 && move.from == layout::partial && inputs[0].dtype != DType::float32)
    throw UsageError("the addends of grains are ", inputs[0].dtype, ". Make them in float32.");
  for (Argument const& in : inputs) check_input(move, in, out, rank, ranks, grains);
}

SHARDLIB_BODY Cut cut_of_sum(Redistribution const& move, int grains) {
  if (move.to == layout::replicated) return {{move.shape.numel()}, 0};
  return {move.shape, move.to.dim, grains};
}

SHARDLIB_BODY StagedBytes staged_bytes(Redistribution const& move, int ranks, DType input,
                                       DType output, int grains) {
  // The first rank has the longest shares.
  Index const most_in = move.from.box(move.shape, 0, ranks, grains).numel();
  Index const most_out = move.to.box(move.shape, 0, ranks, grains).numel();
  bool const was_split = move.from.kind == ActivationLayout::Kind::split;
  bool const is_split = move.to.kind == ActivationLayout::Kind::split;
  if (ranks == 1 || most_in == 0 || move.from == move.to) return {};
  auto const lines = [](Index count, DType dtype) {
    return round_up<std::size_t>(bytes_of(count, dtype), 64);
  };
  if (grains > 0 && move.from == layout::partial) {
    // A subtree's sum, and then that sum packed rank by rank, each unless the addend will do.
    Cut const cut = cut_of_sum(move, grains);
    return {lines(most_in * ((grains > ranks ? 1 : 0) + (cut.has_runs() ? 0 : 1)), input),
            lines(cut.count(0, ranks) * TravellingSubtrees{grains, ranks}.size(), input)};
  }
  if (!was_split && !is_split) return {};
  Cut const before{move.shape, move.from.dim, grains};
  Cut const after{move.shape, move.to.dim, grains};
  if (was_split && is_split) {
    return {after.has_runs() ? 0 : lines(most_in, input),
            before.has_runs() ? 0 : lines(most_out, output)};
  }
  if (move.to == layout::replicated && !before.has_equal_runs(ranks))
    return {0, lines(most_in * ranks, input)};
  if (move.from == layout::partial && !after.has_equal_runs(ranks)) {
    return {lines(most_out * ranks, input),
            after.extent % ranks == 0 ? 0 : lines(most_out, output)};
  }
  return {};
}

SHARDLIB_BODY MoveLabel::MoveLabel(Redistribution const& move, DType input, DType output,
                                   int grains) {
  add(move.from);
  add(" to ");
  add(move.to);
  add(" [");
  for (int dim = 0; dim < move.shape.ndim(); ++dim) {
    if (dim > 0) add(", ");
    add(move.shape[dim]);
  }
  std::uint64_t hash = mix(hash_text(text()), move.accumulate ? 1 : 0);
  for (DType const dtype : {input, output}) hash = mix(hash, static_cast<std::uint64_t>(dtype));
  if (grains > 0) hash = mix(hash, static_cast<std::uint64_t>(grains));
  add("] #");
  add(static_cast<Index>(hash >> 32), 16);
}

SHARDLIB_BODY void MoveLabel::add(std::string_view words) {
  size_ += words.copy(text_.data() + size_, text_.size() - size_);
}

SHARDLIB_BODY void MoveLabel::add(Index number, int base) {
  char* const start = text_.data();
  char const* const end = std::to_chars(start + size_, start + text_.size(), number, base).ptr;
  size_ = static_cast<std::size_t>(end - start);
}

SHARDLIB_BODY void MoveLabel::add(ActivationLayout layout) {
  if (layout.kind != ActivationLayout::Kind::split)
    return add(layout == layout::partial ? "partial" : "replicated");
  add("split ");
  add(layout.dim);
}

}  // namespace detail

SHARDLIB_BODY std::size_t scratch_bytes(Redistribution const& move, int ranks, DType input,
                                        DType output, int grains) {
  detail::StagedBytes const staged = detail::staged_bytes(move, ranks, input, output, grains);
  return staged.sent + staged.received;
}

}  // namespace shardlib
