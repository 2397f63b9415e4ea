#pragma once

#include <shardlib/optim/whole_matrices.hpp>
#include <shardlib/tensor/holdings.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY void require_matrices(std::string_view rule, std::span<Shard const> shards) {
  for (Shard const& shard : shards) {
    TensorInfo const& tensor = *shard.tensor;
    if (tensor.shape.ndim() != 2) {
      throw UsageError(quote(rule), " updates matrices, but ", quote(tensor.name),
                       " has the shape ", tensor.shape,
                       ". Leave it to another optimizer, with `only`.");
    }
  }
}

/// The positions of the matrices, the costliest to transform first.
inline std::vector<std::size_t> by_cost(std::span<LaidOutTensor const> matrices) {
  std::vector<std::pair<double, std::size_t>> costs;
  for (LaidOutTensor const& matrix : matrices) {
    auto const side = static_cast<double>(std::min(matrix.shape[0], matrix.shape[1]));
    costs.emplace_back(-static_cast<double>(matrix.shape.numel()) * side, costs.size());
  }
  std::ranges::sort(costs);
  std::vector<std::size_t> order;
  order.reserve(costs.size());
  for (auto const& [cost, position] : costs) order.push_back(position);
  return order;
}

SHARDLIB_BODY WholeMatrices::WholeMatrices(AnyGroup const& group, std::span<Shard const> shards)
    : mover_{group, std::size_t{64} << 20} {
  std::vector<LaidOutTensor> const matrices =
      exchange_layouts(group.host(), held_tensors_of(shards));

  Index most_elements = 0;
  for (int turn = 0; std::size_t const position : by_cost(matrices)) {
    int const owner = turn++ % group.size();
    Round& round = owner == 0 ? rounds_.emplace_back() : rounds_.back();
    LaidOutTensor const& matrix = round.sharded.emplace_back(matrices[position]);
    Box const box = Box::whole(matrix.shape);
    round.whole.push_back(
        {{matrix.name, matrix.shape, matrix.dtype}, Layout::on_one_rank({&box, 1}, owner)});
    if (owner != group.rank()) continue;
    round.own_shape = matrix.shape;
    round.whole.back().pieces = {{box, nullptr, matrix.dtype, group.memory()}};
    most_elements = std::max(most_elements, box.numel());
  }
  group.host().together("the set-up of an optimizer", [&] {
    whole_ = group.allocate_local(bytes_of(most_elements, DType::float32));
    for (Round& round : rounds_) {
      for (LaidOutTensor& matrix : round.whole) {
        for (Piece& piece : matrix.pieces) piece.data = whole_.get();
      }
      round.inward = {round.sharded, round.whole, group.rank(), group.size()};
      round.outward = {round.whole, round.sharded, group.rank(), group.size()};
      mover_.reserve(round.inward, group.stream());
      mover_.reserve(round.outward, group.stream());
    }
  });
}

SHARDLIB_BODY void WholeMatrices::collect(std::size_t round, NativeStream stream) {
  mover_.run(rounds_[round].inward, rounds_[round].sharded, rounds_[round].whole, stream);
}

SHARDLIB_BODY void WholeMatrices::give_back(std::size_t round, NativeStream stream) {
  mover_.run(rounds_[round].outward, rounds_[round].whole, rounds_[round].sharded, stream);
}

}  // namespace shardlib::detail
