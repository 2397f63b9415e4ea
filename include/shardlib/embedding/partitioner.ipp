#pragma once

#include <shardlib/embedding/partitioner.hpp>

#include <algorithm>
#include <numeric>

namespace shardlib::detail {

SHARDLIB_BODY Partitioner::Partitioner(CostModel const& model, Proposal const& proposal,
                                       double capacity)
    : local_{model.ranks_per_host()},
      costs_(static_cast<std::size_t>(model.options().ranks)),
      room_(costs_.size(), capacity),
      ranks_(proposal.size()) {
  fits_ = place_on_all_ranks(proposal) && place_others(proposal);
}

SHARDLIB_BODY std::optional<double> Partitioner::cost() const {
  return fits_ ? std::optional{std::ranges::max(costs_)} : std::nullopt;
}

SHARDLIB_BODY bool Partitioner::place_on_all_ranks(Proposal const& proposal) {
  std::vector<double> byte_steps(costs_.size() + 1);
  std::vector<double> cost_steps(costs_.size() + 1);
  for (ShardingChoice const* const choice : proposal) {
    byte_steps[0] += choice->sender_bytes;
    if (!choice->is_on_all_ranks()) continue;
    auto const end = static_cast<std::size_t>(choice->blocks);
    byte_steps[0] += choice->block.bytes();
    byte_steps[end - 1] += choice->last.bytes() - choice->block.bytes();
    byte_steps[end] -= choice->last.bytes();
    cost_steps[0] += choice->block.cost_ms;
    cost_steps[end] -= choice->block.cost_ms;
  }
  double bytes = 0;
  double cost = 0;
  for (std::size_t rank = 0; rank < costs_.size(); ++rank) {
    room_[rank] -= bytes += byte_steps[rank];
    costs_[rank] = cost += cost_steps[rank];
  }
  return std::ranges::min(room_) >= 0;
}

SHARDLIB_BODY bool Partitioner::place_others(Proposal const& proposal) {
  std::vector<std::size_t> order;
  for (std::size_t table = 0; table < proposal.size(); ++table) {
    if (!proposal[table]->is_on_all_ranks()) order.push_back(table);
  }
  std::ranges::sort(order, {}, [&](std::size_t table) {
    return std::pair{-proposal[table]->total_bytes(), table};
  });
  for (int rank = 0; !order.empty() && rank < std::ssize(costs_); ++rank)
    by_cost_.insert(key_of(rank));
  return std::ranges::all_of(order, [&](std::size_t table) {
    ShardingChoice const& choice = *proposal[table];
    return choice.sharding == TableSharding::table_row_wise ? place_on_host(table, choice)
                                                            : place_freely(table, choice);
  });
}

SHARDLIB_BODY bool Partitioner::place_freely(std::size_t table, ShardingChoice const& choice) {
  for (Index block = 0; block < choice.blocks; ++block) {
    auto const found = std::ranges::find_if(by_cost_, [&](Key const& key) {
      return has_room(std::get<2>(key), choice.load_of(block));
    });
    if (found == by_cost_.end()) return false;
    put(table, std::get<2>(*found), choice.load_of(block));
  }
  return true;
}

SHARDLIB_BODY bool Partitioner::place_on_host(std::size_t table, ShardingChoice const& choice) {
  int best = -1;
  double least = 0;
  for (int first = 0; first < std::ssize(costs_); first += local_) {
    double const cost =
        std::accumulate(costs_.begin() + first, costs_.begin() + first + local_, 0.0);
    bool fits = best < 0 || cost < least;
    for (int block = 0; fits && block < choice.blocks; ++block)
      fits = has_room(first + block, choice.load_of(block));
    if (fits) std::tie(best, least) = std::pair{first, cost};
  }
  for (int block = 0; best >= 0 && block < choice.blocks; ++block)
    put(table, best + block, choice.load_of(block));
  return best >= 0;
}

SHARDLIB_BODY void Partitioner::put(std::size_t table, int rank, BlockLoad const& load) {
  auto node = by_cost_.extract(key_of(rank));
  costs_[static_cast<std::size_t>(rank)] += load.cost_ms;
  room_[static_cast<std::size_t>(rank)] -= load.bytes();
  node.value() = key_of(rank);
  by_cost_.insert(std::move(node));
  ranks_[table].push_back(rank);
}

}  // namespace shardlib::detail
