#pragma once

#include <shardlib/comm/ordered.hpp>

#include <algorithm>
#include <bit>

namespace shardlib::detail {

/// One call of the `Ordered` algorithm. Rank r owns the r-th run of `slice` input elements.
template <class Place>
class OrderedRun {
 public:
  OrderedRun(GroupState<Place>& group, ErasedReduction<Place> const& reduction,
             StreamRef<Place> stream)
      : group_{group},
        transport_{*group.transport},
        peers_{transport_.peer_memory()},
        reduction_{reduction},
        call_{reduction.call},
        stream_{stream} {}

  void reduce_scatter() {
    Index const count = call_.count;
    with_input(count * transport_.size(), count, [&] { fold_own_slice(0); });
  }

  void all_reduce() {
    Index const count = call_.count;
    with_input(count, round_up(ceil_div<Index>(count, transport_.size()), block_size), [&] {
      if (peers_ != nullptr && bytes(count) * group_.sends.size() <= one_round_bytes) {
        return peers_->read_snapshots(call_, {input_, bytes(count)}, folder(0));
      }
      fold_own_slice(slice_of(transport_.rank()).begin);
      gather_slices();
    });
  }

 private:
  /// Up to this many bytes from all ranks, a second round costs more than each rank folding all of
  /// them (`bench/run collectives`). The bits are the same either way.
  static constexpr std::size_t one_round_bytes = 32 << 10;

  [[nodiscard]] std::size_t bytes(Index count) const { return bytes_of(count, call_.wire); }
  /// Sizes are powers of two, and a division would show in a small call's time.
  [[nodiscard]] Index elements(std::size_t bytes) const {
    return static_cast<Index>(bytes >> std::countr_zero(size_of(call_.wire)));
  }
  [[nodiscard]] void* output_at(Index first) const {
    return advance(reduction_.output, first, reduction_.output_dtype);
  }
  [[nodiscard]] Range slice_of(int rank) const { return chunk(total_, slice_, rank); }

  /// Runs `work` with the input in its wire dtype, and with slots for what arrives.
  template <class Work>
  void with_input(Index total, Index slice, Work work) {
    bool const narrows = call_.wire != call_.dtype;
    total_ = total;
    slice_ = slice;
    slot_bytes_ = std::min(transport_.chunk_bytes(), round_up(bytes(slice), access_bytes));
    std::size_t const input_bytes = narrows ? round_up(bytes(total), access_bytes) : 0;
    std::size_t const slots_bytes = peers_ != nullptr ? 0 : slot_bytes_ * group_.sends.size();
    bool const borrows = input_bytes + slots_bytes > 0;
    std::byte* const scratch =
        borrows ? group_.borrow_scratch(input_bytes + slots_bytes, stream_) : nullptr;
    slots_ = scratch + input_bytes;
    if (narrows) reduction_.convert(scratch, total, stream_);
    input_ = narrows ? scratch : reduction_.input;
    work();
    if (borrows) group_.scratch->give_back(stream_);
  }

  /// For peer memory: folds each window into the output, counting from its element `start`.
  [[nodiscard]] auto folder(Index start) const {
    return [this, start](std::size_t first, std::size_t length, void const* const* sources) {
      reduction_.fold({.count = transport_.size(), .listed = sources},
                      output_at(start + elements(first)), elements(length), reduction_.options,
                      stream_);
    };
  }

  /// Reduces this rank's slice into the output, from that one's element `start` on.
  void fold_own_slice(Index start) {
    if (peers_ != nullptr) {
      offer({0, slice_});
      return peers_->read_pieces(call_, group_.sends, folder(start));
    }
    auto const step = std::max<Index>(elements(slot_bytes_), 1);
    Index first = 0;
    do {  // an empty call is still compared across ranks
      exchange_and_fold({first, first + step}, output_at(start + first));
      first += step;
    } while (first < slice_);
  }

  /// Fills the table of sends with the same window of every rank's slice.
  void offer(Range window) {
    for (int rank = 0; rank < transport_.size(); ++rank) {
      Range const slice = slice_of(rank);
      Range const piece = clamp({slice.begin + window.begin, slice.begin + window.end}, slice);
      group_.sends[static_cast<std::size_t>(rank)] = {advance(input_, piece.begin, call_.wire),
                                                      bytes(piece.size())};
    }
  }

  void exchange_and_fold(Range window, void* out) {
    offer(window);
    auto const self = static_cast<std::size_t>(transport_.rank());
    Outgoing const own = std::exchange(group_.sends[self], {});
    for (std::size_t rank = 0; rank < group_.receives.size(); ++rank) {
      group_.receives[rank] = {slots_ + rank * slot_bytes_, rank == self ? 0 : own.bytes};
    }
    transport_.all_to_all(call_, group_.sends, group_.receives, stream_.native());
    reduction_.fold({.count = transport_.size(),
                     .slots = slots_,
                     .slot_bytes = slot_bytes_,
                     .own_rank = transport_.rank(),
                     .own = own.data},
                    out, elements(own.bytes), reduction_.options, stream_);
  }

  void gather_slices() {
    auto const place_of = [&](int rank) -> Incoming {
      Range const slice = slice_of(rank);
      return {output_at(slice.begin), bytes_of(slice.size(), reduction_.output_dtype)};
    };
    Incoming const own = place_of(transport_.rank());
    if (slice_ * transport_.size() == total_) {
      return transport_.all_gather(call_, {own.data, own.bytes}, reduction_.output,
                                   stream_.native());
    }
    for (int rank = 0; rank < transport_.size(); ++rank) {
      group_.sends[static_cast<std::size_t>(rank)] = {own.data, own.bytes};
      group_.receives[static_cast<std::size_t>(rank)] = place_of(rank);
    }
    transport_.all_to_all(call_, group_.sends, group_.receives, stream_.native());
  }

  GroupState<Place>& group_;
  Transport& transport_;
  PeerMemory* peers_;
  ErasedReduction<Place> const& reduction_;
  Call const& call_;
  StreamRef<Place> stream_;
  void const* input_ = nullptr;
  Index total_ = 0;
  Index slice_ = 0;
  std::byte* slots_ = nullptr;
  std::size_t slot_bytes_ = 0;
};

template <class Place>
void reduce_in_order(GroupState<Place>& group, ErasedReduction<Place> const& reduction,
                     StreamRef<Place> stream) {
  OrderedRun<Place> run{group, reduction, stream};
  if (reduction.call.operation == Operation::all_reduce) return run.all_reduce();
  run.reduce_scatter();
}

}  // namespace shardlib::detail
