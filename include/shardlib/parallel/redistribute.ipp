#pragma once

#include <shardlib/parallel/grain_tree.hpp>
#include <shardlib/parallel/redistribute.hpp>

#include <algorithm>
#include <array>
#include <utility>

namespace shardlib::detail {

/// Adds up a subtree, whose grain `first` has the first of the addends.
template <class Place>
void sum_subtree(Range subtree, GrainArguments const& addends, Index first, Argument const& out,
                 bool accumulate, StreamRef<Place> stream) {
  if (out.count == 0) return;
  TreeSum sum{{out.data, out.dtype}, accumulate};
  add_subtree(sum, subtree, [&](Range node) {
    return static_cast<float const*>(
        node.size() > 1 ? nullptr : addends[static_cast<int>(node.begin - first)].data);
  });
  Loops<Place>::for_each_pack(stream, out.count, sum);
}

/// One checked call of a `Redistributor`. Collectives take equal runs, so any other shares are
/// packed into slots that are as long as the longest.
template <class Place>
class RedistributionRun {
 public:
  RedistributionRun(RedistributorState<Place>& state, ErasedMove<Place> const& call,
                    StreamRef<Place> stream)
      : state_{state},
        group_{state.group},
        rank_{group_.rank()},
        ranks_{group_.size()},
        grains_{state.grains},
        call_{call},
        move_{call.move},
        in_{call.inputs[0]},
        out_{call.out},
        label_{move_, in_.dtype, out_.dtype, grains_},
        stream_{stream} {}

  void run() {
    if (ranks_ == 1 && sums_grains())
      return sum_subtree<Place>({0, grains_}, call_.inputs, 0, out_, move_.accumulate, stream_);
    if (ranks_ == 1) return keep();
    if (stays_on_its_rank()) {
      group_.imply(label_.text());
      return rearrange();
    }
    StagedBytes const staged = staged_bytes(move_, ranks_, in_.dtype, out_.dtype, grains_);
    if (staged.sent + staged.received == 0) return communicate(nullptr, nullptr);
    state_.scratch.reserve(group_, staged.sent + staged.received);
    state_.scratch.use(stream_, [&](std::byte* scratch) {
      communicate(staged.sent > 0 ? scratch : nullptr,
                  staged.received > 0 ? scratch + staged.sent : nullptr);
    });
  }

 private:
  [[nodiscard]] bool sums_grains() const { return grains_ > 0 && move_.from == layout::partial; }
  [[nodiscard]] Cut cut_by(ActivationLayout split) const {
    return {move_.shape, split.dim, grains_};
  }

  [[nodiscard]] bool stays_on_its_rank() const {
    return move_.from == move_.to || move_.from == layout::replicated ||
           move_.to == layout::partial || move_.shape.numel() == 0;
  }

  void rearrange() const {
    if (move_.from == move_.to || move_.shape.numel() == 0) return keep();
    if (move_.to != layout::partial) return take(out_, in_, cut_by(move_.to), rank_);
    if (move_.from != layout::replicated) return pad_with_zeros();
    if (rank_ == 0) return keep();
    zero(out_);
  }

  void communicate(void* sent, void* received) {
    if (sums_grains()) return sum_grains(sent, received);
    if (move_.from == layout::partial) {
      if (sent == nullptr) return reduce(in_, out_);
      return scatter_through(sent, received);
    }
    if (move_.to != layout::replicated) return trade_dimensions(sent, received);
    gather(in_, cut_by(move_.from), received);
  }

  /// This rank's input is its output, but for the dtype and the accumulation.
  void keep() const {
    if (in_.dtype == out_.dtype && !move_.accumulate) return copy(out_.data, in_);
    call_.fold({.count = 1, .own_rank = 0, .own = in_.data}, out_.data, out_.count,
               {.accumulate = move_.accumulate}, stream_);
  }

  void pad_with_zeros() const {
    Cut const cut = cut_by(move_.from);
    if (cut.has_runs()) {  // the share may be in its place already
      Index const start = cut.start(rank_, ranks_);
      zero(out_.part(0, start));
      zero(out_.part(start + in_.count, out_.count - start - in_.count));
    } else {
      zero(out_);
    }
    put(out_, in_, cut, rank_);
  }

  void gather(Argument const& share, Cut const& cut, void* scratch) const {
    if (cut.has_equal_runs(ranks_))
      return group_.all_gather(share.data, out_.data, share.count, out_.dtype, stream_,
                               label_.text());
    Index const slot = cut.count(0, ranks_);
    Argument const slots{scratch, slot * ranks_, out_.dtype};
    Argument const own = slots.part(slot * rank_, slot);
    copy(own.data, share);
    zero(own.part(share.count, slot - share.count));
    group_.all_gather(own.data, slots.data, slot, out_.dtype, stream_, label_.text());
    for (int rank = 0; rank < ranks_; ++rank)
      put(out_, slots.part(slot * rank, cut.count(rank, ranks_)), cut, rank);
  }

  void scatter_through(void* sent, void* received) const {
    Cut const cut = cut_by(move_.to);
    Index const slot = cut.count(0, ranks_);
    Argument const slots{sent, slot * ranks_, in_.dtype};
    for (int rank = 0; rank < ranks_; ++rank) {
      Index const count = cut.count(rank, ranks_);
      take(slots.part(slot * rank, count), in_, cut, rank);
      zero(slots.part(slot * rank + count, slot - count));
    }
    if (out_.count == slot) return reduce(slots, out_);
    Argument const padded{received, slot, out_.dtype};
    if (move_.accumulate) {
      copy(padded.data, out_);
      zero(padded.part(out_.count, slot - out_.count));
    }
    reduce(slots, padded);
    copy(out_.data, padded.part(0, out_.count));
  }

  /// Each rank finishes its share of the sum. See Note [The tree of grains].
  void sum_grains(void* sent, void* received) {
    Cut const cut = cut_of_sum(move_, grains_);
    Index const count = cut.count(rank_, ranks_);
    TravellingSubtrees const subtrees{grains_, ranks_};
    std::array<float const*, HeldGrains::most> arrival_by_first_grain{};
    auto* next = static_cast<float*>(received);
    group_.imply(label_.text());
    for (int round = 0; round < subtrees.rounds(); ++round) {
      Argument outgoing{nullptr, 0, in_.dtype};
      Argument incoming{next, 0, in_.dtype};
      std::ranges::fill(state_.send_counts, 0);
      std::ranges::fill(state_.receive_counts, 0);
      for (auto const& subtree : subtrees) {
        if (subtree.round != round) continue;
        if (subtree.rank == rank_) outgoing = offer(subtree.grains, cut, sent);
        state_.receive_counts[subtree.rank] = static_cast<Index>(bytes_of(count, in_.dtype));
        arrival_by_first_grain[subtree.grains.begin] = next;
        incoming.count += count;
        next += count;
      }
      group_.all_to_all(bytes_in(outgoing), state_.send_counts, bytes_in(incoming),
                        state_.receive_counts, stream_);
    }

    bool const gathers = move_.to == layout::replicated;
    Argument const share = gathers ? out_.part(cut.start(rank_, ranks_), count) : out_;
    TreeSum sum{{share.data, share.dtype}, move_.accumulate};
    add_subtree(sum, {0, grains_}, [&](Range node) {
      return subtrees.has(node) ? arrival_by_first_grain[node.begin] : nullptr;
    });
    shardlib::for_each_pack(stream_, count, sum);
    if (gathers) gather(share, cut, received);
  }

  /// The sum of one of this rank's subtrees, laid out rank by rank. It sets the counts to send.
  Argument offer(Range subtree, Cut const& cut, void* scratch) {
    Index const first = state_.held.first();
    Argument sum = call_.inputs[static_cast<int>(subtree.begin - first)];
    Argument spare{scratch, in_.count, in_.dtype};
    if (subtree.size() > 1) {
      sum = std::exchange(spare, spare.part(in_.count, in_.count));
      sum_subtree<Place>(subtree, call_.inputs, first, sum, false, stream_);
    }
    return pack(sum, cut, cut.has_runs() ? nullptr : spare.data);
  }

  /// Lays an array out rank by rank, in `scratch` unless that is null. It sets the counts to send.
  Argument pack(Argument const& whole, Cut const& cut, void* scratch) {
    Argument const packed{scratch != nullptr ? scratch : whole.data, whole.count, whole.dtype};
    Index first = 0;
    for (int rank = 0; rank < ranks_; ++rank) {
      Argument const piece = packed.part(first, cut.count(rank, ranks_));
      if (scratch != nullptr) take(piece, whole, cut, rank);
      state_.send_counts[rank] = static_cast<Index>(piece.bytes());
      first += piece.count;
    }
    return packed;
  }

  /// Rank r gets its share of this rank's input, and gives its share of this rank's output.
  void trade_dimensions(void* sent, void* received) {
    Cut const of_input{move_.from.box(move_.shape, rank_, ranks_, grains_).sizes, move_.to.dim,
                       grains_};
    Cut const of_output{move_.to.box(move_.shape, rank_, ranks_, grains_).sizes, move_.from.dim,
                        grains_};
    Argument const outgoing = pack(in_, of_input, sent);
    Argument const incoming{received != nullptr ? received : out_.data, out_.count, out_.dtype};
    for (int rank = 0; rank < ranks_; ++rank) {
      state_.receive_counts[rank] =
          static_cast<Index>(bytes_of(of_output.count(rank, ranks_), out_.dtype));
    }
    group_.imply(label_.text());
    group_.all_to_all(bytes_in(outgoing), state_.send_counts, bytes_in(incoming),
                      state_.receive_counts, stream_);
    Index first = 0;
    for (int rank = 0; received != nullptr && rank < ranks_; ++rank) {
      Argument const piece = incoming.part(first, of_output.count(rank, ranks_));
      put(out_, piece, of_output, rank);
      first += piece.count;
    }
  }

  void reduce(Argument const& in, Argument const& out) const {
    call_.reduce(in, out, {.accumulate = move_.accumulate, .label = label_.text()});
  }

  /// Copies a rank's share out of the whole.
  void take(Argument const& share, Argument const& whole, Cut const& cut, int rank) const {
    if (share.count == 0) return;
    Argument const first = whole.part(cut.start(rank, ranks_), share.count / cut.outer);
    if (cut.has_runs()) return copy(share.data, first);
    auto const rows = static_cast<std::size_t>(cut.outer);
    Place::copy_rows(
        {share.data, first.bytes(), first.data, whole.bytes() / rows, first.bytes(), rows},
        stream_);
  }

  /// Copies a rank's share into the whole.
  void put(Argument const& whole, Argument const& share, Cut const& cut, int rank) const {
    if (share.count == 0) return;
    Argument const first = whole.part(cut.start(rank, ranks_), share.count / cut.outer);
    if (cut.has_runs()) return copy(first.data, share);
    auto const rows = static_cast<std::size_t>(cut.outer);
    Place::copy_rows(
        {first.data, whole.bytes() / rows, share.data, first.bytes(), first.bytes(), rows},
        stream_);
  }

  void copy(void* to, Argument const& from) const {
    Place::copy(to, from.data, from.bytes(), stream_);
  }
  void zero(Argument const& array) const { Place::zero(array.data, array.bytes(), stream_); }

  static std::span<std::byte> bytes_in(Argument const& array) {
    return {static_cast<std::byte*>(array.data), array.bytes()};
  }

  RedistributorState<Place>& state_;
  Group<Place> const& group_;
  int rank_;
  int ranks_;
  int grains_;
  ErasedMove<Place> const& call_;
  Redistribution const& move_;
  Argument in_;
  Argument out_;
  MoveLabel label_;
  StreamRef<Place> stream_;
};

template <class Place>
void redistribute(RedistributorState<Place>& state, ErasedMove<Place> const& call,
                  StreamRef<Place> stream) {
  check_redistribution(call.move, call.inputs, call.out, state.group.rank(), state.group.size(),
                       state.grains);
  RedistributionRun<Place>{state, call, stream}.run();
}

template <class Place>
void sum_locally(GrainArguments const& addends, Argument const& out, StreamRef<Place> stream) {
  for (Argument const& addend : addends) {
    require_count("an addend of a local sum", addend.count, out.count, "as many as the output");
    require_apart_or_in_place("a local sum", addend, out, 0);
  }
  sum_subtree<Place>({0, addends.size()}, addends, 0, out, false, stream);
}

}  // namespace shardlib::detail
