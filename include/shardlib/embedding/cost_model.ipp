#pragma once

#include <shardlib/embedding/cost_model.hpp>
#include <shardlib/embedding/table_layout.hpp>

#include <algorithm>
#include <cmath>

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
  auto const [device, host, within, between] = options.bandwidths;
  if (!is_finite(device + host + within + between) ||
      std::min({device, host, within, between}) <= 0) {
    throw UsageError("a bandwidth is not above 0. Give each in GiB a second.");
  }
  require_sound(options.forward);
  require_sound(options.backward);
}

SHARDLIB_BODY double CostModel::capacity() const {
  std::uint64_t const memory =
      options_.memory_bytes.value_or(std::uint64_t{options_.on_gpu ? 32U : 128U} << 30);
  return static_cast<double>(memory) * (1 - options_.reservation) -
         static_cast<double>(options_.dense_bytes);
}

SHARDLIB_BODY BlockLoad CostModel::block(Table const& table, TableSharding sharding, Index rows,
                                         Index width, Index row_blocks) const {
  auto const elements = static_cast<double>(rows) * static_cast<double>(width);
  StateSize const state = table.constraints.optimizer;
  Traffic const traffic = traffic_of(table, row_blocks);
  double const share = static_cast<double>(options_.ranks) / static_cast<double>(row_blocks);
  double const ids = traffic.ids * share;
  double const returned = traffic.returned_rows * share;
  double const step_ids = ids * static_cast<double>(options_.accumulation);
  double const touched =
      static_cast<double>(rows) * -std::expm1(-step_ids / static_cast<double>(rows));
  double const requests = id_bytes(table) * ids + 8 * returned;
  double const gradients = 4 * returned * static_cast<double>(width * options_.accumulation);
  double const log = (options_.on_gpu ? 12 : 28) * step_ids + 16 * touched;
  return {elements * (static_cast<double>(size_of(table.dtype)) + 4 * state.per_element) +
              4 * static_cast<double>(rows) * state.per_row,
          slack * (requests + returned * wire_bytes(width) + gradients + log),
          milliseconds(table, sharding, width, elements)};
}

SHARDLIB_BODY double CostModel::sender_bytes(Table const& table, Index row_blocks, Index copies,
                                             bool is_replicated) const {
  Traffic const traffic = traffic_of(table, row_blocks);
  auto const width = static_cast<double>(table.width);
  double const outputs = table.pooling == Pooling::none ? traffic.ids : traffic.bags;
  double const requests = (id_bytes(table) * traffic.ids + 8 * traffic.returned_rows) *
                          static_cast<double>(copies + (options_.on_gpu ? 0 : 1));
  double const wire =
      traffic.returned_rows * wire_bytes(table.width) * (is_replicated ? options_.ranks : 1);
  double const index = 8 * outputs + (options_.on_gpu ? 8 : 24) * traffic.returned_rows;
  return slack * (requests + wire + 4 * width * (traffic.returned_rows + 2 * outputs) + index);
}

SHARDLIB_BODY CostModel::Traffic CostModel::traffic_of(Table const& table, Index row_blocks) const {
  auto const batch = static_cast<double>(options_.micro_batch);
  auto const blocks = static_cast<double>(row_blocks);
  Traffic traffic{};
  for (double const length : table.constraints.ids_per_bag) {
    // A bag gets one partial sum from each block that holds any of its ids.
    double const reached = std::min(length, blocks * (1 - std::pow(1 - 1 / blocks, length)));
    traffic.bags += batch;
    traffic.ids += batch * length;
    traffic.returned_rows += batch * (table.pooling == Pooling::none ? length : reached);
  }
  return traffic;
}

SHARDLIB_BODY double CostModel::wire_bytes(Index width) const {
  return static_cast<double>(std::max(encoded_row_bytes(options_.forward, width),
                                      encoded_row_bytes(options_.backward, width)));
}

SHARDLIB_BODY double CostModel::milliseconds(Table const& table, TableSharding sharding,
                                             Index width, double elements) const {
  constexpr double gibibyte = 1 << 30;
  Bandwidths const& speed = options_.bandwidths;
  double const ranks = options_.ranks;
  double const local = ranks_per_host();
  double const memory = (options_.on_gpu ? speed.device_memory : speed.host_memory) * gibibyte;
  double const within = speed.within_host * gibibyte;
  double const between = speed.between_hosts * gibibyte;
  double const link = ranks > local ? between : within;
  auto const element = static_cast<double>(size_of(table.dtype));
  auto const d = static_cast<double>(width);

  Traffic const traffic = traffic_of(table, 1);
  double const outputs = table.pooling == Pooling::none ? traffic.ids : traffic.bags;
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
  if (sharding == TableSharding::table_wise || sharding == TableSharding::column_wise) {
    double const narrowness = width >= 128 ? 1 : width >= 64 ? 1.15 : 1.75;
    seconds = narrowness * compute(traffic.ids * ranks, std::max(d, 32.0) * element, out) +
              (out + back) / link;
  } else if (sharding == TableSharding::row_wise) {
    seconds = compute(traffic.ids, d * element, out) + (out + back) / link + 2.455 * back / memory;
  } else if (sharding == TableSharding::table_row_wise) {
    seconds = compute(traffic.ids * ranks / local, d * element, out) + (out + back) / within +
              2.455 * back / memory + (ranks > local ? (out + back) / local / between : 0);
  } else {  // TorchRec gives replicas half the bandwidth of memory
    double const bytes = elements * element;
    double const sharing = bytes * (2 - 1 / std::min(ranks / local, 2.0)) / (local * between);
    seconds =
        2 * (compute(traffic.ids, d * element, outputs * d * element) + 9.22 * bytes / memory) +
        sharing * (ranks > 2 * local ? 2 : 1);
  }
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
    detail::BlockLoad load;
    for (std::size_t block = 0; block < layout.ranks.size(); ++block) {
      if (block == 0 || block + 1 == layout.ranks.size()) {  // only the last may differ
        Shape const sizes = layout.box(block).sizes;
        load = model.block(table, matched[t]->sharding, sizes[0], sizes[1], row_blocks);
      }
      detail::BlockLoad& sum = sums[static_cast<std::size_t>(layout.ranks[block])];
      sum = {sum.table_bytes + load.table_bytes, sum.lookup_bytes + load.lookup_bytes,
             sum.cost_ms + load.cost_ms};
    }
  }
  auto const whole = [](double bytes) {
    return static_cast<std::uint64_t>(std::min(bytes, 0x1p62));
  };
  std::vector<RankLoad> loads;
  for (detail::BlockLoad const& sum : sums) {
    loads.push_back({whole(sum.table_bytes), whole(sum.lookup_bytes + everywhere), sum.cost_ms});
  }
  return loads;
}

}  // namespace shardlib
