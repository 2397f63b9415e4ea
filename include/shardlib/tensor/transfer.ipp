#pragma once

#include <shardlib/tensor/mover.hpp>
#include <shardlib/tensor/transfer.hpp>
#include <shardlib/tensor/transfer_checks.hpp>

#include <algorithm>
#include <exception>

namespace shardlib::detail {

/// Where ranks meet before a run. Unlike the host channel, it allocates nothing each time.
class RollCall {
 public:
  explicit RollCall(AnyGroup const& group)
      : group_{group}, number_{group.lineage().number_a_transfer()} {}

  void reserve() {
    on_host_ = group_.allocate_on_host(bytes());
    placed_ = group_.memory() == Memory::device ? group_.allocate_local(bytes()) : on_host_;
  }

  /// Collective, and the host waits. Throws on every rank if one has a refusal, or has come to run
  /// another transfer.
  void take(std::exception_ptr const& refusal, NativeStream stream) const {
    std::span const all{static_cast<Answer*>(on_host_.get()),
                        static_cast<std::size_t>(group_.size())};
    Answer* const placed = static_cast<Answer*>(placed_.get());
    Answer& own = all[static_cast<std::size_t>(group_.rank())];
    own = {number_, refusal ? 1 : 0};
    copy(placed + group_.rank(), &own, sizeof(own), stream);
    group_.all_gather(placed + group_.rank(), placed, sizeof(own), what, stream);
    copy(all.data(), placed, bytes(), stream);
    group_.synchronize(stream);
    for (Answer const& answer : all) {
      if (answer.number == all.front().number) continue;
      throw MismatchError("rank 0 runs transfer ", all.front().number, " of this group, but rank ",
                          &answer - all.data(), " runs transfer ", answer.number,
                          ". Run transfers in the same order on every rank.");
    }
    if (std::ranges::count(all, 1, &Answer::refuses) == 0) return;
    group_.host().together(what, [&] {
      if (refusal) std::rethrow_exception(refusal);
    });
  }

 private:
  static constexpr std::string_view what = "the start of a transfer";

  struct Answer {
    Index number;
    Index refuses;
  };

  [[nodiscard]] std::size_t bytes() const {
    return sizeof(Answer) * static_cast<std::size_t>(group_.size());
  }
  void copy(void* to, void const* from, std::size_t count, NativeStream stream) const {
    if (to != from) group_.copy_rows({to, count, from, count, count, 1}, stream);
  }

  AnyGroup group_;
  Index number_;
  Allocation on_host_;
  Allocation placed_;
};

struct ErasedTransfer::Parts {
  AnyGroup group;
  std::vector<HeldSource> read;
  std::vector<HeldSource> written;
  Mover mover;
  RollCall roll_call{group};
  std::vector<LaidOutTensor> from{};
  std::vector<LaidOutTensor> to{};
  TransferPlan plan{};
  std::vector<Piece> padding{};
  Allocation zero{};

  /// A piece that reads as zeros in the group's memory, so that a GPU's host need not wait for it.
  [[nodiscard]] Piece zeros_for(Box const& box, DType dtype) const {
    Piece piece = zeros_in(box, dtype);
    piece.data = zero.get();
    piece.memory = group.memory();
    return piece;
  }
};

SHARDLIB_BODY ErasedTransfer::ErasedTransfer(AnyGroup const& group, Holdings const& from,
                                             Holdings const& to, MoveOptions const& options,
                                             PlaneKernel kernel)
    : parts_{std::make_shared<Parts>(
          Parts{group, from.sources, to.sources, {group, options.staging_bytes, kernel}})} {
  Parts& parts = *parts_;
  HostChannel const host = group.host();
  host.together(transfer_set_up, [&] {
    require_valid_end(from, group.memory(), false);
    require_valid_end(to, group.memory(), true);
    parts.roll_call.reserve();
    constexpr std::uint64_t zero = 0;
    parts.zero = group.allocate_local(sizeof(zero));
    group.copy(parts.zero.get(), &zero, sizeof(zero));
    group.synchronize();
  });
  parts.padding = to.padding;
  std::vector<HeldTensor> readable = from.tensors;
  for (HeldTensor& tensor : readable) {
    for (Box const& box : tensor.zeros) tensor.pieces.push_back(parts.zeros_for(box, tensor.dtype));
  }
  Catalogue const offered{host, from.tensors};
  std::vector<HeldTensor> own;
  host.together(transfer_set_up, [&] {
    for (HeldTensor const& tensor : to.tensors) own.push_back(matched(tensor, offered));
  });
  Catalogue const wanted{host, own};
  if (wanted.names().empty())
    throw UsageError("no rank gives a transfer a destination. Give it one on some rank.");
  for (std::string const& name : wanted.names()) {
    std::string const ids = concat(name, open_ids_suffix);
    if (offered.find(ids) != nullptr && wanted.find(ids) == nullptr) refuse_rows_without_ids(name);
  }
  std::vector<HeldTensor> sources = offered.pick(wanted.names(), readable);
  std::vector<HeldTensor> destinations = wanted.pick(wanted.names(), own);
  host.together(transfer_set_up, [&] {
    require_apart(sources, destinations);
    for (HeldTensor const& source : sources) {
      if (std::ranges::count(source.pieces, true, &Piece::primary) > 1)
        refuse_merged_counts(source);
    }
  });

  parts.from = exchange_layouts(host, std::move(sources));
  parts.to = exchange_layouts(host, std::move(destinations));
  host.together(transfer_set_up, [&] {
    parts.plan = {parts.from, parts.to, group.rank(), group.size()};
    parts.mover.reserve(parts.plan, group.stream());
  });
}

SHARDLIB_BODY void ErasedTransfer::run(NativeStream stream) {
  Parts& parts = *parts_;
  bool has_answered = false;
  auto const meet = [&] {
    has_answered = true;
    parts.roll_call.take(nullptr, stream);
  };
  auto const write = [&] {
    parts.mover.run(parts.plan, parts.from, parts.to, stream);
    for (Piece const& piece : parts.padding)
      parts.mover.copier().copy(piece, parts.zeros_for(piece.box, piece.dtype), stream);
    // On a GPU, only this wait shows that a rank has failed and left the values half written.
    parts.group.synchronize(stream);
  };
  try {
    require_ready(parts.read);
    require_ready(parts.written);
    begin_access(parts.read, stream);
    overwrite(parts.written, stream, "transfer", meet, write);
  } catch (Error const&) {
    if (!has_answered) parts.roll_call.take(std::current_exception(), stream);
    throw;
  }
}

SHARDLIB_BODY TransferCost ErasedTransfer::cost() const {
  TransferCost cost{.local_bytes = parts_->plan.local().bytes,
                    .staging_bytes = parts_->mover.staging_bytes()};
  for (TransferPlan::Step const& step : parts_->plan.steps()) {
    cost.sent_bytes += step.sent.bytes;
    cost.received_bytes += step.received.bytes;
  }
  return cost;
}

}  // namespace shardlib::detail
