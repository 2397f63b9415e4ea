#pragma once

#include <shardlib/fsdp/flat_param.hpp>
#include <shardlib/tensor/offload_stage.hpp>

#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Makes all compute copies of a model anew. Offloaded slices stream through the stage.
template <class Place>
class Refresher {
 public:
  Refresher() = default;
  Refresher(std::span<FlatParam<Place> const* const> slices, SharedStage<Place> stage)
      : stage_{std::move(stage)}, plan_{stage_ ? stage_->plan(3) : OffloadPlan{}} {
    for (FlatParam<Place> const* const flat : slices) {
      Refresh const whole = flat->refreshing();
      Memory const memory = flat->flat_shard().memory;
      plan_.add(whole.count, [&](OffloadPlan::Section& section) {
        chunks_.resize(section.chunk + 1);
        chunks_.back().push_back({section.of(whole.master, memory, ArrayUse::read),
                                  section.of(whole.copy, memory, ArrayUse::overwrite),
                                  section.of(whole.codes, memory), section.count});
      });
    }
  }

  void run(StreamRef<Place> stream) const {
    auto const compute = [&](std::size_t chunk) {
      for (Refresh const& each : chunks_[chunk]) each.run<Place>(stream);
    };
    plan_.has_copies() ? stage_->run(plan_, stream, compute) : compute(0);
  }

 private:
  SharedStage<Place> stage_;
  OffloadPlan plan_;
  std::vector<std::vector<Refresh>> chunks_ = std::vector<std::vector<Refresh>>(1);
};

}  // namespace shardlib::detail
