#pragma once

#include <shardlib/parallel/redistribute.hpp>

namespace shardlib::detail {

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
        call_{call},
        move_{call.move},
        in_{call.in},
        out_{call.out},
        label_{move_, in_.dtype, out_.dtype},
        stream_{stream} {}

  void run() {
    if (ranks_ == 1) return keep();
    if (stays_on_its_rank()) {
      group_.imply(label_.text());
      return rearrange();
    }
    StagedBytes const staged = staged_bytes(move_, ranks_, in_.dtype, out_.dtype);
    if (staged.sent + staged.received == 0) return communicate(nullptr, nullptr);
    state_.scratch.reserve(group_, staged.sent + staged.received);
    state_.scratch.use(stream_, [&](std::byte* scratch) {
      communicate(staged.sent > 0 ? scratch : nullptr,
                  staged.received > 0 ? scratch + staged.sent : nullptr);
    });
  }

 private:
  [[nodiscard]] bool stays_on_its_rank() const {
    return move_.from == move_.to || move_.from == layout::replicated ||
           move_.to == layout::partial || move_.shape.numel() == 0;
  }

  void rearrange() const {
    if (move_.from == move_.to || move_.shape.numel() == 0) return keep();
    if (move_.to != layout::partial) return take(out_, in_, {move_.shape, move_.to.dim}, rank_);
    if (move_.from != layout::replicated) return pad_with_zeros();
    if (rank_ == 0) return keep();
    zero(out_);
  }

  void communicate(void* sent, void* received) {
    if (move_.from == layout::partial) {
      if (sent == nullptr) return reduce(in_, out_);
      return scatter_through(sent, received);
    }
    if (move_.to != layout::replicated) return trade_dimensions(sent, received);
    if (received != nullptr) return gather_through(received);
    group_.all_gather(in_.data, out_.data, in_.count, in_.dtype, stream_, label_.text());
  }

  /// This rank's input is its output, but for the dtype and the accumulation.
  void keep() const {
    if (in_.dtype == out_.dtype && !move_.accumulate) return copy(out_.data, in_);
    call_.fold({.count = 1, .own_rank = 0, .own = in_.data}, out_.data, out_.count,
               {.accumulate = move_.accumulate}, stream_);
  }

  void pad_with_zeros() const {
    Cut const cut{move_.shape, move_.from.dim};
    if (cut.has_runs()) {  // the share may be in its place already
      Index const start = cut.start(rank_, ranks_);
      zero(out_.part(0, start));
      zero(out_.part(start + in_.count, out_.count - start - in_.count));
    } else {
      zero(out_);
    }
    put(out_, in_, cut, rank_);
  }

  void gather_through(void* scratch) const {
    Cut const cut{move_.shape, move_.from.dim};
    Index const slot = cut.count(0, ranks_);
    Argument const slots{scratch, slot * ranks_, in_.dtype};
    Argument const own = slots.part(slot * rank_, slot);
    copy(own.data, in_);
    zero(own.part(in_.count, slot - in_.count));
    group_.all_gather(own.data, slots.data, slot, in_.dtype, stream_, label_.text());
    for (int rank = 0; rank < ranks_; ++rank)
      put(out_, slots.part(slot * rank, cut.count(rank, ranks_)), cut, rank);
  }

  void scatter_through(void* sent, void* received) const {
    Cut const cut{move_.shape, move_.to.dim};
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

  /// Rank r gets its share of this rank's input, and gives its share of this rank's output.
  void trade_dimensions(void* sent, void* received) {
    Cut const of_input{move_.from.box(move_.shape, rank_, ranks_).sizes, move_.to.dim};
    Cut const of_output{move_.to.box(move_.shape, rank_, ranks_).sizes, move_.from.dim};
    Argument const outgoing{sent != nullptr ? sent : in_.data, in_.count, in_.dtype};
    Argument const incoming{received != nullptr ? received : out_.data, out_.count, out_.dtype};
    Index first = 0;
    for (int rank = 0; rank < ranks_; ++rank) {
      Argument const piece = outgoing.part(first, of_input.count(rank, ranks_));
      if (sent != nullptr) take(piece, in_, of_input, rank);
      state_.send_counts[rank] = static_cast<Index>(piece.bytes());
      state_.receive_counts[rank] =
          static_cast<Index>(bytes_of(of_output.count(rank, ranks_), out_.dtype));
      first += piece.count;
    }
    group_.imply(label_.text());
    group_.all_to_all(bytes_in(outgoing), state_.send_counts, bytes_in(incoming),
                      state_.receive_counts, stream_);
    first = 0;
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
  check_redistribution(call.move, call.in, call.out, state.group.rank(), state.group.size());
  RedistributionRun<Place>{state, call, stream}.run();
}

}  // namespace shardlib::detail
