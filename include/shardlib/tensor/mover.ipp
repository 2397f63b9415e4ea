#pragma once

#include <shardlib/tensor/mover.hpp>

#include <algorithm>

namespace shardlib::detail {

inline constexpr std::string_view transfer_label = "the moving of tensors";

/// A position in a message: for each route, for each tensor of its batch, the box's elements.
class Mover::Cursor {
 public:
  using Route = TransferPlan::Route;

  /// `piece` picks a route's position among the pieces of these tensors.
  Cursor(TransferPlan const& plan, TransferPlan::Message const& message,
         std::span<LaidOutTensor const> tensors, std::uint32_t Route::* piece)
      : batches_{plan.batches()}, routes_{message.routes}, tensors_{tensors}, piece_{piece} {}

  /// Passes the next bytes, which lie at `staged`. For each of their boxes it calls `visit` with a
  /// piece there, and with the one of this rank that holds the box.
  void pass(std::byte* staged, Memory memory, std::size_t bytes,
            Callback<void(Piece const&, Piece const&)> visit) {
    while (bytes > 0) {
      Box const& box = routes_.front().box;
      std::size_t const taken = std::min(bytes, TransferPlan::padded_bytes(box, wire()) - done_);
      Range part{elements_in(done_), std::min(elements_in(done_ + taken), box.numel())};
      for (void* next = staged; part.begin < part.end;) {
        Piece const piece{first_box_of_part(box, part), next, wire(), memory};
        visit(piece, own());
        part.begin += piece.box.numel();
        next = advance(next, piece.box.numel(), wire());
      }
      skip(taken);
      staged += taken;
      bytes -= taken;
    }
  }

  /// If the next bytes lie in this rank's `memory` just as they travel, it passes them and returns
  /// where they are. They then need no staging.
  void* pass_in_place(Memory memory, std::size_t bytes) {
    if (bytes == 0) return nullptr;
    Piece const piece = own().within(routes_.front().box);
    if (piece.dtype != wire() || piece.memory != memory || !piece.is_contiguous() ||
        done_ + bytes > bytes_of(piece.box.numel(), wire()))
      return nullptr;
    void* const first = static_cast<std::byte*>(piece.data) + done_;
    skip(bytes);
    return first;
  }

 private:
  [[nodiscard]] TransferPlan::Batch const& batch() const { return batches_[routes_.front().batch]; }
  [[nodiscard]] DType wire() const { return batch().wire; }
  [[nodiscard]] Piece const& own() const {
    return tensors_[batch().tensors[tensor_]].pieces[routes_.front().*piece_];
  }
  [[nodiscard]] Index elements_in(std::size_t bytes) const {
    return static_cast<Index>(bytes / size_of(wire()));
  }

  /// @pre The bytes end within the present box.
  void skip(std::size_t bytes) {
    done_ += bytes;
    if (done_ < TransferPlan::padded_bytes(routes_.front().box, wire())) return;
    done_ = 0;
    if (++tensor_ < batch().tensors.size()) return;
    tensor_ = 0;
    routes_ = routes_.subspan(1);
  }

  std::span<TransferPlan::Batch const> batches_;
  std::span<Route const> routes_;
  std::span<LaidOutTensor const> tensors_;
  std::uint32_t Route::* piece_;
  /// The position in the first route's batch, and the bytes of that tensor's box that have passed.
  std::size_t tensor_ = 0;
  std::size_t done_ = 0;
};

// Half of the budget is for the two windows, and half for copies through the host. A window is no
// larger than what the transport likes to stage at once, which keeps it in a CPU's cache.
SHARDLIB_BODY Mover::Mover(AnyGroup const& group, std::size_t staging_bytes, PlaneKernel kernel)
    : group_{group},
      copier_{group, std::min(staging_bytes / 2, default_staging_bytes), kernel},
      window_bytes_{
          std::clamp<std::size_t>(staging_bytes / 32 * 8, 8,
                                  group.chunk_bytes() * static_cast<std::size_t>(group.size()))} {
  group_.host().agree("the staging budget", concat(staging_bytes, " bytes"));
}

SHARDLIB_BODY void Mover::reserve(TransferPlan const& plan, NativeStream stream) {
  if (group_.shares_memory()) return;
  std::size_t longest = 0;
  for (TransferPlan::Step const& step : plan.steps())
    longest = std::max({longest, step.sent.bytes, step.received.bytes});
  std::size_t const bytes = std::min(longest, window_bytes_);
  if (bytes <= buffer_bytes_) return;
  group_.synchronize(stream);
  buffers_.reset();
  buffer_bytes_ = 0;
  buffers_ = group_.allocate_local(2 * bytes);
  buffer_bytes_ = bytes;
}

SHARDLIB_BODY void Mover::run(TransferPlan const& plan, std::span<LaidOutTensor const> from,
                              std::span<LaidOutTensor const> to, NativeStream stream) {
  reserve(plan, stream);
  std::size_t written = plan.local().bytes;
  for (TransferPlan::Step const& step : plan.steps()) written += step.received.bytes;
  Reuse const reuse = written >= uncached_copy_bytes ? Reuse::late : Reuse::soon;

  for (TransferPlan::Step const& step : plan.steps()) {
    Cursor out{plan, step.sent, from, &TransferPlan::Route::from_piece};
    Cursor in{plan, step.received, to, &TransferPlan::Route::to_piece};
    if (!group_.shares_memory()) {
      exchange_in_windows(step, out, in, stream);
      continue;
    }
    // A long message goes around the caches too. Between cores that share none, that is faster by a
    // third (`bench/run transfer`).
    Reuse const letters = step.sent.bytes >= uncached_copy_bytes ? Reuse::late : Reuse::soon;
    auto const pack = [&](std::byte* window, std::size_t bytes) {
      out.pass(window, Memory::host, bytes,
               [&](Piece const& staged, Piece const& own) { copy_on_host(staged, own, letters); });
    };
    auto const unpack = [&](std::byte* window, std::size_t bytes) {
      in.pass(window, Memory::host, bytes,
              [&](Piece const& staged, Piece const& own) { copy_on_host(own, staged, reuse); });
    };
    group_.exchange_in_place({step.to, step.sent.bytes}, pack, {step.from, step.received.bytes},
                             unpack, transfer_label);
  }
  for (TransferPlan::Route const& route : plan.local().routes) {
    for (std::size_t const i : plan.batches()[route.batch].tensors) {
      copier_.copy(to[i].pieces[route.to_piece], from[i].pieces[route.from_piece], stream, reuse);
    }
  }
}

SHARDLIB_BODY void Mover::exchange_in_windows(TransferPlan::Step const& step, Cursor& out,
                                              Cursor& in, NativeStream stream) {
  Memory const memory = group_.memory();
  auto* const outgoing = static_cast<std::byte*>(buffers_.get());
  std::byte* const incoming = outgoing + buffer_bytes_;
  for (std::size_t done = 0; done < std::max(step.sent.bytes, step.received.bytes);
       done += window_bytes_) {
    auto const window_of = [&](TransferPlan::Message const& message) {
      return std::min(window_bytes_, message.bytes - std::min(done, message.bytes));
    };
    AnyGroup::Parcel const sent{step.to, window_of(step.sent)};
    AnyGroup::Parcel const received{step.from, window_of(step.received)};
    void const* const source = out.pass_in_place(memory, sent.bytes);
    void* const target = in.pass_in_place(memory, received.bytes);
    if (source == nullptr) {
      out.pass(outgoing, memory, sent.bytes,
               [&](Piece const& staged, Piece const& own) { copier_.copy(staged, own, stream); });
    }
    group_.exchange(sent, source != nullptr ? source : outgoing, received,
                    target != nullptr ? target : incoming, transfer_label, stream);
    if (target == nullptr) {
      in.pass(incoming, memory, received.bytes,
              [&](Piece const& staged, Piece const& own) { copier_.copy(own, staged, stream); });
    }
  }
}

SHARDLIB_BODY void Mover::move(std::vector<HeldTensor> from, std::vector<HeldTensor> to) {
  HostChannel const host = group_.host();
  std::vector<LaidOutTensor> const sources = exchange_layouts(host, std::move(from));
  std::vector<LaidOutTensor> const destinations = exchange_layouts(host, std::move(to));
  TransferPlan plan;
  host.together(transfer_label, [&] {
    plan = {sources, destinations, group_.rank(), group_.size()};
    reserve(plan, group_.stream());
  });
  run(plan, sources, destinations, group_.stream());
  group_.synchronize();
}

}  // namespace shardlib::detail
