#pragma once

#include <shardlib/fsdp/plan.hpp>
#include <shardlib/tensor/spec.hpp>
#include <shardlib/tensor/transfer_plan.hpp>

#include <functional>
#include <map>

#include "llama_shapes.hpp"
#include "timing.hpp"

// One rank's planning of a transfer of Llama 405B from 16,384 ranks to 512 others. The boxes that
// the ranks would exchange are made here, once for each kind of tensor, as the exchange sends them.
// That is timed too.

namespace bench {

inline constexpr int training_ranks = 16'384;
inline constexpr int serving_ranks = 512;

/// A rank's boxes of a tensor, with the rank counted within its end of the transfer.
using BoxesOf = std::function<std::vector<sl::Box>(sl::TensorInfo const&, int)>;

inline std::vector<sl::detail::LaidOutTensor> lay_out(sl::ModelInfo const& model, sl::DType dtype,
                                                      sl::Range ranks, BoxesOf const& boxes_of) {
  std::map<std::string, std::shared_ptr<sl::detail::Layout const>> by_kind;
  std::vector<sl::detail::LaidOutTensor> tensors;
  for (sl::TensorInfo const& tensor : model.tensors()) {
    std::string kind = tensor.name;
    std::erase_if(kind, [](char c) { return c >= '0' && c <= '9'; });
    auto& layout = by_kind[kind];
    if (!layout) {
      std::vector<sl::detail::Layout::Entry> entries;
      for (int rank = 0; rank < ranks.size(); ++rank) {
        for (sl::Box const& box : boxes_of(tensor, rank))
          entries.push_back({box, static_cast<int>(ranks.begin) + rank});
      }
      layout = std::make_shared<sl::detail::Layout const>(entries);
    }
    tensors.push_back({{tensor.name, tensor.shape, dtype}, layout});
  }
  return tensors;
}

/// Times a trainer's plan and a server's, and keeps the slower.
inline void time_plans(benchmark::State& state, Ranks const& ranks, BoxesOf const& trained,
                       BoxesOf const& served) {
  constexpr int all = training_ranks + serving_ranks;
  sl::Model<> const model = llama_405b();
  std::vector<double> seconds;
  while (state.KeepRunning()) {
    double& slower = seconds.emplace_back();
    for (int const rank : {9001, training_ranks + 77}) {
      slower = std::max(slower, seconds_from_barrier(ranks, [&] {
                          sl::detail::TransferPlan const plan{
                              lay_out(model, sl::DType::float32, {0, training_ranks}, trained),
                              lay_out(model, sl::DType::bfloat16, {training_ranks, all}, served),
                              rank, all};
                          if (plan.steps().empty())
                            throw sl::UsageError("the rank would move nothing.");
                        }));
    }
    state.SetIterationTime(slower);
  }
  state.counters["median_ms"] = slowest_median_ms(ranks, seconds);
}

inline void add_plans(sl::Group<>& /*alone*/, Ranks const& ranks) {
  // `FullySharded`'s flat slices, to 64 copies of the model on 8 tensor-parallel ranks each.
  add("plan_405b_servers", 3, [&](benchmark::State& state) {
    sl::Model<> const model = llama_405b();
    sl::detail::ShardingPlan const plan{
        model, sl::wrap::ByKind{"Block"}.units(model), {}, training_ranks};
    std::map<std::string, std::pair<sl::FlatLayout const*, sl::FlatLayout::Entry const*>> places;
    for (sl::detail::UnitLayout const& unit : plan.units) {
      for (auto const& entry : unit.trained.entries())
        places[entry.info.name] = {&unit.trained, &entry};
    }
    auto const slices = [&](sl::TensorInfo const& tensor, int rank) {
      auto const [unit, entry] = places.at(tensor.name);
      return sl::detail::boxes_of_part(sl::Box::whole(tensor.shape), unit->part(*entry, rank));
    };
    time_plans(state, ranks, slices, [](sl::TensorInfo const& tensor, int rank) {
      if (tensor.shape.ndim() == 1) return std::vector{sl::Box::whole(tensor.shape)};
      bool const is_by_columns =
          tensor.name.ends_with("o_proj.weight") || tensor.name.ends_with("down_proj.weight");
      return sl::ChunkSpec{is_by_columns ? 1 : 0}.boxes(tensor.shape, rank % 8, 8);
    });
  });
  // The worst case, in which every server needs a box of every matrix from every trainer.
  add("plan_405b_columns", 3, [&](benchmark::State& state) {
    auto const chunks = [](int dim, int count) {
      return [=](sl::TensorInfo const& tensor, int rank) {
        return sl::ChunkSpec{dim}.boxes(tensor.shape, rank, count);
      };
    };
    time_plans(state, ranks, chunks(0, training_ranks), chunks(-1, serving_ranks));
  });
}

}  // namespace bench
