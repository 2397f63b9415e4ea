#pragma once

#include <shardlib/embedding/cost_model.hpp>
#include <shardlib/embedding/routing.hpp>
#include <shardlib/embedding/table_layout.hpp>

#include <algorithm>
#include <cmath>
#include <utility>

namespace shardlib {

namespace detail {

SHARDLIB_BODY std::string describe_dense(PlannerOptions const& options) {
  if (options.dense_bytes == 0) return {};
  return " beside a dense model of " + megabytes(static_cast<double>(options.dense_bytes)) +
         " a rank";
}

SHARDLIB_BODY CostModel::CostModel(PlannerOptions const& options) : options_{options} {
  int const local = ranks_per_host();
  if (options.ranks < 1 || local < 1 || options.ranks % local != 0) {
    throw UsageError("cannot plan for ", options.ranks, " ranks with ", local,
                     " on each host. Use 1 or more, and make the first a multiple of the second.");
  }
  if (options.micro_batch < 1 || options.accumulation < 1) {
    throw UsageError("micro_batch is ", options.micro_batch, " and accumulation ",
                     options.accumulation, ". Use 1 or more.");
  }
  if (!is_finite(options.reservation) || options.reservation < 0 || options.reservation > 1) {
    throw UsageError("the reservation is ", options.reservation, ". Use a fraction from 0 to 1.");
  }
  auto const [device, host, within, between, to_device, disk] = options.bandwidths;
  if (!is_finite(device + host + within + between + to_device + disk) ||
      std::min({device, host, within, between, to_device, disk}) <= 0) {
    throw UsageError("a bandwidth is not above 0. Give each in GiB a second.");
  }
  require_sound(options.forward);
  require_sound(options.backward);
}

SHARDLIB_BODY TableRoom CostModel::capacity() const {
  constexpr std::uint64_t of_a_gpu = std::uint64_t{32} << 30;
  constexpr std::uint64_t of_a_host = std::uint64_t{128} << 30;
  auto const left = [&](std::uint64_t memory, std::uint64_t taken) {
    return static_cast<double>(memory) * (1 - options_.reservation) - static_cast<double>(taken);
  };
  if (!options_.on_gpu) {
    return {left(options_.memory_bytes.value_or(of_a_host), options_.dense_bytes),
            static_cast<double>(options_.disk_bytes.value_or(0))};
  }
  return {left(options_.memory_bytes.value_or(of_a_gpu), options_.dense_bytes),
          std::max(left(options_.host_memory_bytes.value_or(of_a_host), options_.offloaded_bytes),
                   0.0)};
}

/// How many of `rows` are met by so many ids that are spread evenly.
inline double rows_met(Index rows, double ids) {
  return static_cast<double>(rows) * -std::expm1(-ids / static_cast<double>(rows));
}

/// The rows that a block keeps, which under open ids are a little more than its share.
inline Index rows_kept(Table const& table, PlannedBlock const& block) {
  if (!table.open_ids) return block.rows;
  Index const block_rows = ceil_div(table.rows, block.row_blocks);
  return TableLayout{table.rows, table.width, false, block_rows, table.width, {}, true}
      .stored_rows();
}

SHARDLIB_BODY BlockLoad CostModel::load_of(Table const& table, PlannedBlock const& block) const {
  StateSize const state = table.constraints.optimizer;
  Index const kept = rows_kept(table, block);
  auto const rows = static_cast<double>(kept);
  double const row_bytes = static_cast<double>(block.width) *
                               (static_cast<double>(size_of(table.dtype)) + 4 * state.per_element) +
                           4 * state.per_row;
  BlockLoad load{table.open_ids ? rows * id_map_bytes_per_row : 0, lookup_bytes(table, block), 0,
                 milliseconds(table, block)};
  // A CPU sorts one block's uses at a time.
  if (!options_.on_gpu) load.shared_bytes = slack * 32 * step_ids(table, block);
  if (block.home == TableHome::memory) {
    load.table_bytes += rows * row_bytes;
    return load;
  }

  // A map gives each row's slot in the cache, and each slot has a record beside its row.
  auto const slots =
      static_cast<double>(std::clamp(block.cache_rows, least_cache(table, block), kept));
  load.table_bytes += 4 * rows + slots * (row_bytes + 36);
  load.home_bytes = rows * row_bytes;
  // Each miss brings a row in, and sends another home.
  double const misses = rows_met(kept, step_ids(table, block)) * (1 - slots / rows) /
                        static_cast<double>(options_.accumulation);
  Bandwidths const& speed = options_.bandwidths;
  double const link = block.home == TableHome::host ? speed.host_to_device : speed.disk;
  load.cost_ms += 1e3 * 2 * misses * row_bytes / (link * 0x1p30);
  return load;
}

SHARDLIB_BODY Index CostModel::least_cache(Table const& table, PlannedBlock const& block) const {
  Index const rows = rows_kept(table, block);
  double const ids = step_ids(table, block);
  // The host of a GPU does not know which ids repeat.
  double const slots = 9.0 / 8 * (options_.on_gpu ? ids : rows_met(rows, ids));
  return slots < static_cast<double>(rows) ? static_cast<Index>(std::ceil(slots)) : rows;
}

SHARDLIB_BODY double CostModel::step_ids(Table const& table, PlannedBlock const& block) const {
  return traffic_of(table, block.row_blocks).asked_ids * options_.ranks *
         static_cast<double>(options_.accumulation) / static_cast<double>(block.row_blocks);
}

SHARDLIB_BODY double CostModel::lookup_bytes(Table const& table, PlannedBlock const& block) const {
  Traffic const traffic = traffic_of(table, block.row_blocks);
  double const share = static_cast<double>(options_.ranks) / static_cast<double>(block.row_blocks);
  double const answers = traffic.answers * share;
  double const plain = 4 * answers * static_cast<double>(block.width);
  double const unencoded = options_.forward.wire == Wire::fp32              ? 0
                           : block.sharding == TableSharding::data_parallel ? plain / options_.ranks
                                                                            : plain;
  double const sizes =
      sizeof(RequestSize) * static_cast<double>(table.features.size()) * options_.ranks;
  double const owner =
      traffic.request_bytes * share + answers * wire_bytes(block.width) + unencoded;
  // The log keeps each use of a row until the step, and the index sorts those.
  double const logged = step_ids(table, block);
  double const log = plain * static_cast<double>(options_.accumulation) + 16 * logged;
  double const index = (options_.on_gpu ? 68 : 60) * logged;
  // A cache and a map of open ids each turn ids into places.
  bool const is_cached = block.home != TableHome::memory;
  double const places = traffic.asked_ids * share *
                            (table.open_ids ? 72
                             : is_cached    ? 16
                                            : 0) +
                        (is_cached ? 8 * rows_met(block.rows, logged) : 0);
  return sizes + slack * (owner + log + index + places);
}

SHARDLIB_BODY double CostModel::sender_bytes(Table const& table, Index row_blocks, Index copies,
                                             bool is_replicated) const {
  Traffic const traffic = traffic_of(table, row_blocks);
  auto const width = static_cast<double>(table.width);
  bool const is_weighted = table.constraints.is_weighted;
  double const sizes = sizeof(RequestSize) * static_cast<double>(table.features.size()) *
                       static_cast<double>(row_blocks * copies);
  // A GPU takes a copy of the input, and sorts all features at once.
  double const router = 8 * traffic.bags +
                        (is_weighted || table.pooling == Pooling::mean ? 68 : 56) * traffic.ids +
                        (options_.on_gpu ? 8 * traffic.bags + (is_weighted ? 36 : 32) * traffic.ids
                                         : 16 * traffic.longest_sort);
  double const unencoded = options_.backward.wire == Wire::fp32 ? 0 : 4 * width;
  double const wire = traffic.answers * (wire_bytes(table.width) + unencoded) *
                      (is_replicated ? options_.ranks : 1);
  bool const stays_on_wire = options_.forward.wire == Wire::fp32 && row_blocks == 1;
  double const rows = 2 * traffic.outputs + (stays_on_wire ? 0 : traffic.answers);
  return sizes + slack * (router + traffic.request_bytes * static_cast<double>(copies) + wire +
                          4 * width * rows);
}

SHARDLIB_BODY CostModel::Traffic CostModel::traffic_of(Table const& table, Index row_blocks) const {
  RowCut const cut{table.rows, ceil_div(table.rows, row_blocks), row_blocks, table.open_ids};
  std::vector<Index> const& sizes = table.constraints.batch_sizes;
  Traffic traffic{};
  for (std::size_t feature = 0; double const length : table.constraints.ids_per_bag) {
    Index const batch = sizes.empty() ? options_.micro_batch : sizes[feature++];
    auto const bags = static_cast<double>(batch);
    double const ids = bags * length;
    bool const merges = KeyToRoute{{0, batch}, cut, table.pooling}.merges(
        static_cast<Index>(std::min(ids, 0x1p62)));
    double const asked = merges && !table.open_ids ? rows_met(table.rows, ids) : ids;
    double const answers = merges ? asked : bags * static_cast<double>(row_blocks);
    traffic.bags += bags;
    traffic.ids += ids;
    traffic.outputs += table.pooling == Pooling::none ? ids : bags;
    if (merges || row_blocks > 1) traffic.longest_sort = std::max(traffic.longest_sort, ids);
    traffic.asked_ids += asked;
    traffic.request_bytes +=
        merges ? 8 * asked : (table.constraints.is_weighted ? 12 : 8) * ids + 8 * answers;
    traffic.answers += answers;
  }
  return traffic;
}

SHARDLIB_BODY double CostModel::wire_bytes(Index width) const {
  return static_cast<double>(std::max(encoded_row_bytes(options_.forward, width),
                                      encoded_row_bytes(options_.backward, width)));
}

SHARDLIB_BODY double CostModel::milliseconds(Table const& table, PlannedBlock const& block) const {
  TableSharding const sharding = block.sharding;
  Index const width = block.width;
  constexpr double gibibyte = 1 << 30;
  Bandwidths const& speed = options_.bandwidths;
  double const ranks = options_.ranks;
  double const local = ranks_per_host();
  double const memory = (options_.on_gpu ? speed.device_memory : speed.host_memory) * gibibyte;
  // CPU ranks copy through their memory, into a buffer and out of it.
  double const within = options_.on_gpu ? speed.within_host * gibibyte
                                        : std::min(speed.within_host * gibibyte, memory / 4);
  double const between = speed.between_hosts * gibibyte;
  double const link = ranks > local ? between : within;
  auto const element = static_cast<double>(size_of(table.dtype));
  auto const d = static_cast<double>(width);

  Traffic const traffic = traffic_of(table, 1);
  double const outputs = traffic.outputs;
  double const out =
      outputs * ranks * static_cast<double>(encoded_row_bytes(options_.forward, width));
  double const back =
      outputs * ranks * static_cast<double>(encoded_row_bytes(options_.backward, width));
  // Backward costs twice the forward, and the gradient of ids' weights a little more than one.
  double const passes = table.constraints.is_weighted ? 4.1 : 3;
  auto const compute = [&](double ids, double row_bytes, double output) {
    return passes * ((table.constraints.is_weighted ? 16 : 8) * ids + ids * row_bytes + output) /
           memory;
  };

  double seconds = 0;
  if (sharding == TableSharding::table_wise || sharding == TableSharding::column_wise ||
      sharding == TableSharding::table_column_wise) {
    double const narrowness = !options_.on_gpu || width >= 128 ? 1 : width >= 64 ? 1.15 : 1.75;
    double const least_width = options_.on_gpu ? 32 : 16;
    seconds = narrowness * compute(traffic.ids * ranks, std::max(d, least_width) * element, out) +
              (out + back) / link;
  } else if (sharding == TableSharding::row_wise) {
    seconds = compute(traffic.ids, d * element, out) + (out + back) / link + 2.455 * back / memory;
  } else if (sharding == TableSharding::table_row_wise || sharding == TableSharding::grid) {
    seconds = compute(traffic.ids * ranks / local, d * element, out) + (out + back) / within +
              2.455 * back / memory + (ranks > local ? (out + back) / local / between : 0);
  } else {  // TorchRec gives replicas half the bandwidth of memory
    double const bytes = static_cast<double>(block.rows) * d * element;
    double const sharing = bytes * (2 - 1 / std::min(ranks / local, 2.0)) / (local * between);
    seconds =
        2 * (compute(traffic.ids, d * element, outputs * d * element) + 9.22 * bytes / memory) +
        sharing * (ranks > 2 * local ? 2 : 1);
  }
  // A CPU sorts an id by its block in about the time that it takes to move 128 bytes.
  if (!options_.on_gpu && block.row_blocks > 1) seconds += 128 * traffic.ids / memory;
  return 1e3 * seconds;
}

}  // namespace detail

SHARDLIB_BODY std::vector<RankLoad> estimate_loads(Tables const& tables, EmbeddingPlan const& plan,
                                                   PlannerOptions options) {
  options.ranks = plan.ranks;
  options.forward = plan.forward;
  options.backward = plan.backward;
  detail::CostModel const model{options};
  std::vector<detail::BlockLoad> sums(static_cast<std::size_t>(plan.ranks));
  double everywhere = 0;
  auto const matched = detail::match(tables, plan);
  for (std::size_t t = 0; t < matched.size(); ++t) {
    Table const& table = tables.all()[t];
    detail::TableLayout const layout = detail::layout_of(table, *matched[t], plan.ranks);
    auto const row_blocks = static_cast<Index>(layout.row_blocks());
    everywhere += model.sender_bytes(table, row_blocks, std::ssize(layout.ranks) / row_blocks,
                                     layout.is_replicated);
    detail::PlannedBlock planned{matched[t]->sharding, 0,           0,
                                 row_blocks,           layout.home, layout.cache_rows};
    detail::BlockLoad load;
    for (std::size_t block = 0; block < layout.ranks.size(); ++block) {
      Index const rows = layout.rows_of(layout.row_block_of(block)).size();
      Index const width = layout.columns(layout.column_block_of(block)).size();
      if (rows != planned.rows || width != planned.width) {  // most are like the one before
        planned.rows = rows;
        planned.width = width;
        load = model.load_of(table, planned);
      }
      sums[static_cast<std::size_t>(layout.ranks[block])].join(load);
    }
  }
  auto const whole = [](double bytes) {
    return static_cast<std::uint64_t>(std::min(bytes, 0x1p62));
  };
  std::vector<RankLoad> loads;
  for (detail::BlockLoad const& sum : sums) {
    loads.push_back({whole(sum.table_bytes), whole(sum.lookup_bytes + everywhere), sum.cost_ms,
                     whole(sum.home_bytes)});
  }
  return loads;
}

}  // namespace shardlib
