#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/tensor/copier.hpp>
#include <shardlib/tensor/sharded_tensor.hpp>
#include <shardlib/tensor/transfer.hpp>

#include <optional>
#include <span>
#include <utility>
#include <vector>

/// @file
/// Moves a sharded tensor's values, between any layouts and with their dtype kept. Each call runs
/// on the group's stream and returns when its result is ready. An array may be in the host's memory
/// or in the group's. A bad argument on one rank is thrown on all. Each call plans anew, so use a
/// `Transfer` for a move that repeats, for many tensors at once, or for another dtype.

namespace shardlib {

namespace detail {

template <class Tensor>
std::string describe(Tensor const& tensor) {
  return concat(quote(tensor.name()), ' ', dtype_of<typename Tensor::Value>, ' ', tensor.shape());
}

void require_box(Box const& box, TensorInfo const& tensor, Index room);

/// Collective. Checks the arrays of a gather or a scatter, and returns the root's as a piece.
template <class Tensor>
std::vector<Piece> whole_on_root(std::string_view what, Tensor const& tensor, void* data,
                                 Index count, int root) {
  HostChannel const host = tensor.group().host();
  host.agree(what, concat(describe(tensor), " with root ", root));
  require_rank("the root", root, host.size());
  bool const is_root = host.rank() == root;
  host.together(what, [&] {
    require_count(concat(what, "'s array"), count, is_root ? tensor.shape().numel() : 0,
                  is_root ? "the root's is the whole tensor" : "only the root gives one");
  });
  if (!is_root || count == 0) return {};
  return {{Box::whole(tensor.shape()), data, dtype_of<typename Tensor::Value>}};
}

/// Collective. Moves the values of a tensor, whose own pieces are not looked at.
void move_pieces(AnyGroup const& group, HeldTensor const& tensor, std::vector<Piece> from,
                 std::vector<Piece> to, MoveOptions const& options);

template <class Tensor>
void move_pieces(Tensor const& tensor, std::vector<Piece> from, std::vector<Piece> to,
                 MoveOptions const& options) {
  move_pieces(tensor.group(), {tensor.name(), tensor.shape(), dtype_of<typename Tensor::Value>},
              std::move(from), std::move(to), options);
}

}  // namespace detail

/// Collective. The root's `whole` gets the tensor. Other ranks pass an empty array.
template <class Tensor>
void gather(Tensor const& tensor, std::span<typename Tensor::Value> whole, int root = 0,
            MoveOptions const& options = {}) {
  auto const to = detail::whole_on_root("gather", tensor, whole.data(), std::ssize(whole), root);
  tensor.status()->require_sound();
  detail::move_pieces(tensor, detail::pieces_of(tensor.shards()), to, options);
}

/// Collective. The inverse of `gather`. Replicas are filled too.
template <class Tensor>
void scatter(Tensor& tensor, std::span<typename Tensor::Value const> whole, int root = 0,
             MoveOptions const& options = {}) {
  auto* const data = const_cast<typename Tensor::Value*>(whole.data());
  auto const from = detail::whole_on_root("scatter", tensor, data, std::ssize(whole), root);
  detail::move_pieces(tensor, from, detail::pieces_of(tensor.shards()), options);
  tensor.status()->spoiled.clear();
}

/// Collective. Each rank gets the box that it asks for: another rank's shard, say, or the whole
/// tensor. A rank that wants nothing passes no box.
template <class Tensor>
void fetch(Tensor const& tensor, std::optional<Box> const& box,
           std::span<typename Tensor::Value> values, MoveOptions const& options = {}) {
  HostChannel const host = tensor.group().host();
  host.agree("fetch", detail::describe(tensor));
  std::vector<Piece> to;
  host.together("fetch", [&] {
    if (!box) return;
    detail::require_box(*box, *tensor.shards().front().tensor, std::ssize(values));
    to.push_back({*box, values.data(), dtype_of<typename Tensor::Value>});
  });
  tensor.status()->require_sound();
  detail::move_pieces(tensor, detail::pieces_of(tensor.shards()), to, options);
}

/// Whether `read_remote` works: the tensor is `shared`, and its ranks share memory.
template <class Tensor>
bool can_read_remote(Tensor const& tensor) {
  return tensor.options().shared && tensor.group().shares_memory();
}

/// `fetch` by one rank alone, with no call by the owners. Order it against their writes yourself,
/// with a barrier. It works even after they have destroyed their tensors.
/// @throws UsageError unless `can_read_remote`.
template <class Tensor>
void read_remote(Tensor const& tensor, Box const& box, std::span<typename Tensor::Value> values) {
  using T = typename Tensor::Value;
  std::vector<LocalShard<T const>> primary;
  for (int rank = 0; rank < tensor.group().size(); ++rank) {
    if (!detail::is_primary(tensor.spec(), rank)) continue;
    for (auto const& shard : tensor.shards_of(rank)) primary.push_back(shard);
  }
  detail::require_box(box, *tensor.shards().front().tensor, std::ssize(values));
  Piece const to{box, values.data(), dtype_of<T>};
  for (auto const& shard : primary) {
    Piece const from{shard.box, const_cast<T*>(shard.view.data()), dtype_of<T>};
    detail::copy_on_host(to, from);
  }
}

/// Collective. Copies between two tensors of one group, shape and dtype, in any layouts and memory.
template <class From, class To>
void reshard_into(From const& from, To& to, MoveOptions const& options = {}) {
  static_assert(dtype_of<typename From::Value> == dtype_of<typename To::Value>,
                "shardlib: resharding keeps the dtype");
  HostChannel const host = from.group().host();
  host.agree("reshard", detail::describe(from) + " to " + detail::describe(to));
  host.together("reshard", [&] {
    if (from.group() == to.group()) return;
    throw UsageError(detail::quote(from.name()), " and ", detail::quote(to.name()), " are on ",
                     "different groups. Use one, with placements to keep to some of its ranks.");
  });
  if (from.shape() != to.shape()) {
    throw ShapeError("cannot reshard ", detail::describe(from), " into ", detail::describe(to),
                     ". Give them the same shape.");
  }
  from.status()->require_sound();
  detail::move_pieces(from, detail::pieces_of(from.shards()), detail::pieces_of(to.shards()),
                      options);
  to.status()->spoiled.clear();
}

/// Collective. A new tensor with the same values and options, laid out by `spec`.
template <class T, class Old, class Storage, class Place, class Spec>
[[nodiscard]] auto reshard(ShardedTensor<T, Old, Storage, Place> const& tensor, Spec spec,
                           MoveOptions const& options = {}) {
  ShardedTensor<T, Spec, Storage, Place> result{tensor.group(), std::move(spec), tensor.shape(),
                                                init::Empty{}, tensor.options()};
  shardlib::reshard_into(tensor, result, options);
  return result;
}

/// Collective. Replaces the tensor, and so its views, unless every rank would keep its boxes.
/// In that case it keeps its old spec too.
template <class T, class Spec, class Storage, class Place>
void reshard_in_place(ShardedTensor<T, Spec, Storage, Place>& tensor, Spec spec,
                      MoveOptions const& options = {}) {
  HostChannel const host = tensor.group().host();
  int moves = 0;
  host.together("reshard", [&] {
    int const rank = host.rank();
    moves = spec.boxes(tensor.shape(), rank, host.size()) != tensor.boxes_of(rank) ? 1 : 0;
  });
  if (std::ranges::max(host.all_gather("reshard", moves)) == 0) return;
  tensor = shardlib::reshard(tensor, std::move(spec), options);
}

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/reshard.ipp>
#endif
