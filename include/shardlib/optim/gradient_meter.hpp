#pragma once

#include <shardlib/device/task_table.hpp>
#include <shardlib/kernels/norm.hpp>
#include <shardlib/optim/report.hpp>
#include <shardlib/tensor/shard.hpp>

#include <cmath>
#include <span>

namespace shardlib::detail {

/// One meter's figures, in the placement's memory.
struct Reading {
  ExactSum const* squares;
  Totals const* totals;
  StepReport* report;
};

/// Combines meters into one norm and one decision, and writes them to each meter's report.
template <std::size_t Count>
struct Conclude {
  Reading readings[Count];

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    double squares = 0;
    bool lacks_data = false;
    for (Reading const& reading : readings) {
      double const weight = reading.totals->weight;
      lacks_data |= weight == 0;
      if (weight != 0) squares += reading.squares->value() / (weight * weight);
    }
    for (Reading const& reading : readings) {
      StepReport& report = *reading.report;
      report.total_weight = reading.totals->weight;
      report.loss = report.total_weight == 0 ? 0 : reading.totals->loss / report.total_weight;
      report.grad_norm = is_finite(squares) ? ::sqrt(squares) : squares;
      report.clip_factor = 1;
      report.skipped = lacks_data || !is_finite(squares);
    }
  }
};

/// Measures the L2 norm of some of a source's gradients in one read-only pass. The sum is exact
/// across 64-element blocks, so it does not depend on which rank holds which.
template <class Source>
class GradientMeter {
  static_assert(ParameterSource<Source>,
                "shardlib: this needs a ParameterSource, such as FullySharded or ParameterList");

 public:
  using Place = typename Source::Place;

  /// The memory is ready once the group's stream has been waited for.
  GradientMeter(Source& source, std::span<Parameter const> parameters)
      : source_{&source},
        squares_{local_buffer<ExactSum>(source.group(), 1)},
        report_{local_buffer<StepReport>(source.group(), 1)} {
    Group<Place> const& group = source.group();
    for (Parameter const& parameter : parameters) {
      if (!parameter.master.primary) continue;
      tasks_.add({{parameter.gradient, parameter.gradient_dtype}}, parameter.master.part.size());
    }
    tasks_.upload(group.stream(), group.allocator());
    scratch_ = local_buffer<std::byte>(
        group, static_cast<Index>(Loops<Place>::sum_scratch_bytes(tasks_.list())));
    Place::zero(report_.data(), sizeof(StepReport), group.stream());
  }

  /// Collective. Ranks compare the `label`, wherever they compare calls.
  Reading measure(StreamRef<Place> stream, std::string_view label = "the gradient norm") {
    source_->begin_access(stream);
    Loops<Place>::sum_blocks(stream, tasks_.list(), squares_.data(),
                             std::span{scratch_.data(), scratch_.bytes()});
    std::span<std::int64_t> const bins{reinterpret_cast<std::int64_t*>(squares_.data()),
                                       ExactSum::bin_count};
    source_->group().all_reduce(bins, bins, {.label = label}, stream);
    return {squares_.data(), source_->totals(), report_.data()};
  }

  [[nodiscard]] Source& source() const { return *source_; }
  [[nodiscard]] StepReport* report() const { return report_.data(); }
  [[nodiscard]] PendingReport<Place> pending(StreamRef<Place> stream) const {
    return {source_->group(), report_.data(), stream};
  }

 private:
  Source* source_;
  TaskTable<Squares, Place> tasks_;
  Buffer<std::byte, Place> scratch_;
  Buffer<ExactSum, Place> squares_;
  Buffer<StepReport, Place> report_;
};

}  // namespace shardlib::detail
