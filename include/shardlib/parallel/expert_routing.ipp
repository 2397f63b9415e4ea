#pragma once

#include <shardlib/parallel/expert_routing.hpp>
#include <shardlib/tensor/mesh_layout.hpp>

#include <limits>

namespace shardlib {

SHARDLIB_BODY std::size_t routing_bytes(DispatchOptions const& options) {
  detail::require_sound(options);
  return detail::buffer_bytes<detail::ExpertChoice>(options.max_tokens * options.top_k);
}

namespace detail {

SHARDLIB_BODY void require_sound(DispatchOptions const& options) {
  constexpr Index most = std::numeric_limits<std::int32_t>::max();
  auto const require = [](std::string_view name, Index value, Index limit) {
    if (value >= 1 && value <= limit) return;
    throw UsageError("DispatchOptions::", name, " is ", value, ". Set it from 1 to ", limit, '.');
  };
  require("experts", options.experts, Index{1} << 20);
  require("top_k", options.top_k, options.experts);
  require("width", options.width, Index{1} << 24);
  require("max_tokens", options.max_tokens, most / options.top_k);
  require("capacity", options.capacity, Index{1} << 36);
  if (!is_training_dtype(options.dtype)) {
    throw UsageError("DispatchOptions::dtype is ", options.dtype,
                     ". Give float32, bfloat16 or float16.");
  }
}

SHARDLIB_BODY std::vector<std::int32_t> ExpertKeys::table() const {
  std::vector<std::int32_t> keys;
  for (int rank = 0; rank < ranks; ++rank) {
    Index const held = even_share(experts, rank, static_cast<int>(ranks)).size();
    for (Index turn = 0; turn < held; ++turn)
      keys.push_back(static_cast<std::int32_t>(of(turn, rank)));
  }
  return keys;
}

SHARDLIB_BODY Index KeyCounts::sent_by(Index rank) const {
  Index total = 0;
  for (Index key = 0; key < keys.count(); ++key) total += at(rank, key);
  return total;
}

SHARDLIB_BODY Index KeyCounts::sent_to(Index rank) const {
  Index total = 0;
  for (Index source = 0; source < keys.ranks; ++source) {
    for (Index turn = 0; turn < keys.turns; ++turn) total += at(source, keys.of(turn, rank));
  }
  return total;
}

SHARDLIB_BODY void KeyCounts::require_capacity(Index capacity) const {
  Index busiest = 0;
  Index most = 0;
  Index all = 0;
  for (Index rank = 0; rank < keys.ranks; ++rank) {
    Index const rows = sent_to(rank);
    all += rows;
    if (rows <= most) continue;
    busiest = rank;
    most = rows;
  }
  if (most <= capacity) return;
  throw ShapeError("a routing sends ", most, " of its ", all, " rows to the experts of rank ",
                   busiest, " of their group, but the capacity is ", capacity,
                   ". No token is dropped, so raise the capacity to at least ", most,
                   ", or route fewer tokens at once.");
}

SHARDLIB_BODY RowRuns::RowRuns(ExpertKeys const& all_keys)
    : keys{all_keys},
      sent(static_cast<std::size_t>(keys.count() + 1)),
      landed(static_cast<std::size_t>(keys.count())),
      arrived(sent.size()) {}

SHARDLIB_BODY void RowRuns::assign(KeyCounts const& counts, int rank) {
  for (Index key = 0; key < keys.count(); ++key) sent[key + 1] = sent[key] + counts.at(rank, key);
  for (Index owner = 0; owner < keys.ranks; ++owner) {
    Index row = 0;
    for (Index turn = 0; turn < keys.turns; ++turn) {
      Index const key = keys.of(turn, owner);
      for (Index source = 0; source < keys.ranks; ++source) {
        if (source == rank) landed[key] = row;
        row += counts.at(source, key);
        if (owner == rank) arrived[keys.of(turn, source) + 1] = row;
      }
    }
  }
}

SHARDLIB_BODY void require_expert_and_source(ExpertKeys const& keys, int rank, Index expert,
                                             int source) {
  auto const ranks = static_cast<int>(keys.ranks);
  require_rank("the source of an expert's rows", source, ranks);
  Index const held = even_share(keys.experts, rank, ranks).size();
  if (expert >= 0 && expert < held) return;
  throw UsageError("a routing was asked for the rows of expert ", expert, ", but this rank has ",
                   held, " experts. Count its own from 0.");
}

}  // namespace detail
}  // namespace shardlib
