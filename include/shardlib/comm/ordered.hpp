#pragma once

#include <shardlib/comm/group_state.hpp>
#include <shardlib/comm/reduction.hpp>
#include <shardlib/core/shape.hpp>

#include <algorithm>
#include <type_traits>

namespace shardlib {
namespace detail {

/// One call of the `Ordered` algorithm. Rank r owns the r-th run of `slice` input elements.
template <class Place, class In, class Out, class Reduce>
class OrderedRun {
  using Wire = std::conditional_t<(sizeof(Reduce) < sizeof(In)), Reduce, In>;

 public:
  OrderedRun(GroupState<Place>& group, Operation operation,
             Reduction<In, Out, Reduce> const& reduction, StreamRef<Place> stream)
      : group_{group},
        transport_{*group.transport},
        peers_{transport_.peer_memory()},
        reduction_{reduction},
        call_{call_of<Wire>(operation, reduction)},
        stream_{stream} {}

  void reduce_scatter() {
    Index const count = reduction_.count;
    with_input(count * transport_.size(), count, [&] { fold_own_slice(reduction_.output); });
  }

  void all_reduce() {
    Index const count = reduction_.count;
    with_input(count, round_up(ceil_div<Index>(count, transport_.size()), block_size), [&] {
      if (peers_ != nullptr && bytes(count) * group_.sends.size() <= one_round_bytes) {
        return peers_->read_snapshots(call_, {input_, bytes(count)}, folder(reduction_.output));
      }
      fold_own_slice(reduction_.output + slice_of(transport_.rank()).begin);
      gather_slices();
    });
  }

 private:
  /// Up to this many bytes from all ranks, a second round costs more than each rank folding all of
  /// them (`bench/run collectives`). The bits are the same either way.
  static constexpr std::size_t one_round_bytes = 32 << 10;

  static std::size_t bytes(Index count) { return static_cast<std::size_t>(count) * sizeof(Wire); }
  [[nodiscard]] Range slice_of(int rank) const { return chunk(total_, slice_, rank); }

  /// Runs `work` with the input in its wire dtype, and with slots for what arrives.
  template <class Work>
  void with_input(Index total, Index slice, Work work) {
    constexpr bool narrows = !std::is_same_v<Wire, In>;
    total_ = total;
    slice_ = slice;
    slot_bytes_ = std::min(transport_.chunk_bytes(), round_up(bytes(slice), access_bytes));
    std::size_t const input_bytes = narrows ? round_up(bytes(total), access_bytes) : 0;
    std::size_t const slots_bytes = peers_ != nullptr ? 0 : slot_bytes_ * group_.sends.size();
    bool const borrows = input_bytes + slots_bytes > 0;
    std::byte* const scratch =
        borrows ? group_.borrow_scratch(input_bytes + slots_bytes, stream_) : nullptr;
    slots_ = scratch + input_bytes;
    if constexpr (narrows) {
      auto* const narrowed = reinterpret_cast<Wire*>(scratch);
      convert<Place>(reduction_.input, narrowed, total, stream_);
      input_ = narrowed;
    } else {
      input_ = reduction_.input;
    }
    work();
    if (borrows) group_.scratch_use.record(stream_);
  }

  [[nodiscard]] auto folder(Out* out) const {
    return [this, out](std::size_t first, std::size_t length, void const* const* sources) {
      fold<Place, Wire>({.count = transport_.size(), .listed = sources}, out + first / sizeof(Wire),
                        static_cast<Index>(length / sizeof(Wire)), reduction_.options, stream_);
    };
  }

  void fold_own_slice(Out* out) {
    if (peers_ != nullptr) {
      offer({0, slice_});
      return peers_->read_pieces(call_, group_.sends, folder(out));
    }
    auto const step = std::max<Index>(static_cast<Index>(slot_bytes_ / sizeof(Wire)), 1);
    Index first = 0;
    do {  // an empty call is still compared across ranks
      exchange_and_fold({first, first + step}, out + first);
      first += step;
    } while (first < slice_);
  }

  /// Fills the table of sends with the same window of every rank's slice.
  void offer(Range window) {
    for (int rank = 0; rank < transport_.size(); ++rank) {
      Range const slice = slice_of(rank);
      Range const piece = clamp({slice.begin + window.begin, slice.begin + window.end}, slice);
      group_.sends[static_cast<std::size_t>(rank)] = {input_ + piece.begin, bytes(piece.size())};
    }
  }

  void exchange_and_fold(Range window, Out* out) {
    offer(window);
    auto const self = static_cast<std::size_t>(transport_.rank());
    Outgoing const own = std::exchange(group_.sends[self], {});
    for (std::size_t rank = 0; rank < group_.receives.size(); ++rank) {
      group_.receives[rank] = {slots_ + rank * slot_bytes_, rank == self ? 0 : own.bytes};
    }
    transport_.all_to_all(call_, group_.sends, group_.receives, stream_.native());
    fold<Place, Wire>({.count = transport_.size(),
                       .slots = slots_,
                       .slot_bytes = slot_bytes_,
                       .own_rank = transport_.rank(),
                       .own = own.data},
                      out, static_cast<Index>(own.bytes / sizeof(Wire)), reduction_.options,
                      stream_);
  }

  void gather_slices() {
    auto const place_of = [&](int rank) -> Incoming {
      Range const slice = slice_of(rank);
      return {reduction_.output + slice.begin, bytes_of(slice.size(), dtype_of<Out>)};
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
  Reduction<In, Out, Reduce> const& reduction_;
  Call call_;
  StreamRef<Place> stream_;
  Wire const* input_ = nullptr;
  Index total_ = 0;
  Index slice_ = 0;
  std::byte* slots_ = nullptr;
  std::size_t slot_bytes_ = 0;
};

}  // namespace detail

/// The reduction whose bits never depend on the transport, the timing or the size of a call.
///
/// Each contribution moves to its owner in its own dtype, or in the reduce dtype if that is
/// narrower. The owner adds them one at a time in rank order, in fp32 for the training dtypes.
struct Ordered {
  /// Collective, in the order of `stream`. Name the algorithm to `Group::reduce_scatter`, which
  /// checks the arguments and calls this.
  template <class Group, class In, class Out, class Reduce, class Stream>
  static void reduce_scatter(Group const& group, Reduction<In, Out, Reduce> const& reduction,
                             Stream stream) {
    detail::OrderedRun{state_of(group), detail::Operation::reduce_scatter, reduction, stream}
        .reduce_scatter();
  }

  /// The same, for `Group::all_reduce`.
  template <class Group, class In, class Out, class Reduce, class Stream>
  static void all_reduce(Group const& group, Reduction<In, Out, Reduce> const& reduction,
                         Stream stream) {
    detail::OrderedRun{state_of(group), detail::Operation::all_reduce, reduction, stream}
        .all_reduce();
  }
};

}  // namespace shardlib
