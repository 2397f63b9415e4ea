#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/tensor/cast.hpp>
#include <shardlib/tensor/mover.hpp>
#include <shardlib/tensor/transfer.hpp>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

namespace shardlib::detail {

inline constexpr std::string_view transfer_set_up = "the set-up of a transfer";

/// The tensors at one end of a transfer, whichever ranks list them, under each of their names.
class Catalogue {
 public:
  struct Entry {
    Shape shape;
    DType dtype;
    /// The first of its tensor's names.
    std::string tensor;
    /// The first rank that lists it.
    int rank;
  };

  /// Collective. Ranks mostly list the same tensors, so only one copy of each list travels.
  Catalogue(HostChannel const& host, std::span<HeldTensor const> own) {
    std::string text;
    for (HeldTensor const& tensor : own) {
      append(text, tensor.name, tensor);
      for (std::string const& alias : tensor.aliases) append(text, alias, tensor);
    }
    std::set<std::uint64_t> seen;
    int rank = 0;
    for (std::uint64_t const hash : host.all_gather(transfer_set_up, hash_text(text))) {
      if (seen.insert(hash).second) enter(host.broadcast(transfer_set_up, text, rank), rank);
      ++rank;
    }
  }

  /// The names in the order in which they were first listed.
  [[nodiscard]] std::span<std::string const> names() const { return names_; }
  [[nodiscard]] Entry const* find(std::string const& name) const {
    auto const found = entries_.find(name);
    return found == entries_.end() ? nullptr : &found->second;
  }

  /// The tensors of these names, with the pieces that this rank has of each.
  [[nodiscard]] std::vector<HeldTensor> pick(std::span<std::string const> names,
                                             std::span<HeldTensor const> own) const {
    std::map<std::string_view, HeldTensor const*> held;
    for (HeldTensor const& tensor : own) {
      held[tensor.name] = &tensor;
      for (std::string const& alias : tensor.aliases) held[alias] = &tensor;
    }
    std::vector<HeldTensor> picked;
    for (std::string const& name : names) {
      Entry const& entry = entries_.at(name);
      picked.push_back({name, entry.shape, entry.dtype});
      if (auto const found = held.find(name); found != held.end())
        picked.back().pieces = found->second->pieces;
    }
    return picked;
  }

 private:
  /// What comes before the two names of an entry, as it travels. It has no padding to hash.
  struct Head {
    std::size_t name_bytes;
    std::size_t tensor_bytes;
    std::size_t dtype;
    std::size_t ndim;
    std::array<Index, Shape::max_dimensions> extents;
  };

  static void append(std::string& text, std::string const& name, HeldTensor const& tensor) {
    Head head{name.size(),
              tensor.name.size(),
              static_cast<std::size_t>(tensor.dtype),
              static_cast<std::size_t>(tensor.shape.ndim()),
              {}};
    std::ranges::copy(tensor.shape, head.extents.begin());
    text.append(reinterpret_cast<char const*>(&head), sizeof(head))
        .append(name)
        .append(tensor.name);
  }

  void enter(std::string_view text, int rank) {
    auto const take = [&](std::size_t bytes) {
      return std::exchange(text, text.substr(bytes)).substr(0, bytes);
    };
    while (!text.empty()) {
      Head head{};
      std::memcpy(&head, take(sizeof(head)).data(), sizeof(head));
      std::string const name{take(head.name_bytes)};
      Entry const entry{Shape{std::span{head.extents}.first(head.ndim)},
                        static_cast<DType>(head.dtype), std::string{take(head.tensor_bytes)}, rank};
      auto const [known, is_new] = entries_.try_emplace(name, entry);
      if (is_new) names_.push_back(name);
      Entry const& first = known->second;
      if (first.shape == entry.shape && first.dtype == entry.dtype) continue;
      throw MismatchError(quote(name), " is ", first.dtype, ' ', first.shape, " on rank ",
                          first.rank, ", but ", entry.dtype, ' ', entry.shape, " on rank ", rank,
                          ". Give it one shape and dtype at each end of a transfer.");
    }
  }

  std::map<std::string, Entry> entries_;
  std::vector<std::string> names_;
};

inline void require_valid_piece(HeldTensor const& tensor, Piece const& piece, Memory reach,
                                bool is_written) {
  bool has_strides = piece.strides.ndim() == tensor.shape.ndim();
  for (int dim = 0; has_strides && piece.box.numel() > 0 && dim < piece.strides.ndim(); ++dim)
    has_strides = piece.box.sizes[dim] == 1 || piece.strides[dim] >= (is_written ? 1 : 0);
  if (!piece.box.fits_in(tensor.shape) || piece.dtype != tensor.dtype || !has_strides ||
      (piece.data == nullptr && piece.box.numel() > 0)) {
    throw ShapeError(quote(tensor.name), " is ", tensor.dtype, ' ', tensor.shape,
                     ", but has the piece ", piece.dtype, ' ', piece.box, " with the strides ",
                     piece.strides, ". Give each piece that dtype, a box inside the tensor, ",
                     "memory, and a positive stride for each dimension.");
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

/// The addresses from a piece's first byte to its last.
inline std::pair<std::uintptr_t, std::uintptr_t> span_of(Piece const& piece) {
  Index last = 0;
  for (int dim = 0; dim < piece.strides.ndim(); ++dim)
    last += (piece.box.sizes[dim] - 1) * piece.strides[dim];
  auto const first = reinterpret_cast<std::uintptr_t>(piece.data);
  return {first, first + bytes_of(last + 1, piece.dtype)};
}

/// Throws if a run could overwrite what it has yet to read. A piece may stay just where it is.
inline void require_apart(std::span<HeldTensor const> from, std::span<HeldTensor const> to) {
  // For each address where a piece begins, the farthest end of it and of all that begin before.
  std::map<std::uintptr_t, std::uintptr_t> reach;
  for (HeldTensor const& tensor : from) {
    for (Piece const& piece : tensor.pieces) {
      if (piece.box.numel() == 0) continue;
      auto const [begin, end] = span_of(piece);
      reach[begin] = std::max(reach[begin], end);
    }
  }
  std::uintptr_t farthest = 0;
  for (auto& [begin, end] : reach) end = farthest = std::max(farthest, end);
  for (std::size_t i = 0; i < to.size(); ++i) {
    for (Piece const& piece : to[i].pieces) {
      auto const is_same = [&](Piece const& other) {
        return other.data == piece.data && other.box == piece.box &&
               other.strides == piece.strides && other.dtype == piece.dtype;
      };
      if (piece.box.numel() == 0 || std::ranges::any_of(from[i].pieces, is_same)) continue;
      auto const [begin, end] = span_of(piece);
      auto const after = reach.lower_bound(end);
      if (after == reach.begin() || std::prev(after)->second <= begin) continue;
      throw UsageError("a transfer would write ", quote(to[i].name),
                       " over memory that it reads. Give the destination memory of its own.");
    }
  }
}

struct ErasedTransfer::Parts {
  AnyGroup group;
  std::vector<HeldSource> read;
  std::vector<HeldSource> written;
  Mover mover;
  /// Ranks compare it, so that they cannot run two transfers in different orders.
  std::string label = concat("transfer ", group.lineage().number_a_transfer());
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
  std::vector<HeldTensor> sources = offered.pick(wanted.names(), readable);
  std::vector<HeldTensor> destinations = wanted.pick(wanted.names(), own);
  host.together(transfer_set_up, [&] { require_apart(sources, destinations); });

  parts.from = exchange_layouts(host, std::move(sources));
  parts.to = exchange_layouts(host, std::move(destinations));
  host.together(transfer_set_up, [&] {
    parts.plan = {parts.from, parts.to, group.rank(), group.size()};
    parts.mover.reserve(parts.plan, group.stream());
  });
}

SHARDLIB_BODY void ErasedTransfer::run(NativeStream stream) {
  Parts& parts = *parts_;
  for (HeldSource const& held : parts.written) {
    if (!held.source.has_pending_gradients()) continue;
    throw UsageError(
        "cannot transfer into a model between a backward pass and its step: the ",
        "gradients so far are those of its old weights. Call `step` or `discard` first.");
  }
  begin_access(parts.read, stream);
  overwrite(
      parts.written, stream, "transfer", [&] { parts.group.barrier(parts.label, stream); },
      [&] {
        parts.mover.run(parts.plan, parts.from, parts.to, stream);
        for (Piece const& piece : parts.padding)
          parts.mover.copier().copy(piece, parts.zeros_for(piece.box, piece.dtype), stream);
      });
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
