#pragma once

#include <shardlib/optim/gradient_meter.hpp>
#include <shardlib/optim/judge.hpp>

#include <span>

namespace shardlib::detail {

template <class Place>
void Judge<Place>::use(Mesh<Place> const& mesh) {
  stages_.reset();
  if (mesh.has("pipeline")) stages_ = mesh.along("pipeline");
}

template <class Place>
void Judge<Place>::limit_overflows(Index steps) {
  if (steps < 0) throw UsageError("the limit on overflows is ", steps, ". Use 0 for none.");
  max_overflows_ = steps;
}

template <class Place>
PendingReport<Place> Judge<Place>::last_report(StreamRef<Place> stream) const {
  this->begin_access(stream);
  return pending(stream);
}

template <class Place>
Judge<Place>::Judge(Group<Place> const& group)
    : OwnState<Place>{group},
      tally_{this->keep(local_buffer<Tally>(group, 1))},
      report_{this->keep(local_buffer<StepReport>(group, 1))} {
  Place::zero(report_, sizeof(StepReport), group.stream());
}

template <class Place>
void Judge<Place>::add(Reading reading, Norm norm, bool is_first, StreamRef<Place> stream) {
  shardlib::for_each(stream, 1, AddReading{reading, norm, scale(stream), is_first, tally_});
}

template <class Place>
void Judge<Place>::hear_other_stages(Norm norm, StreamRef<Place> stream) {
  if (!stages_) return;
  std::span const fields{&tally_->power, sizeof(Tally) / sizeof(double)};
  stages_->all_reduce(fields, fields,
                      {.op = norm == Norm::max ? ReduceOp::max : ReduceOp::sum,
                       .label = "the norm across pipeline stages"},
                      stream);
}

template <class Place>
void Judge<Place>::conclude(Norm norm, Totals const* totals, StepReport* report,
                            StreamRef<Place> stream) {
  shardlib::for_each(stream, 1, Conclude{tally_, norm, scale(stream), totals, report});
}

template <class Place>
void Judge<Place>::close(StreamRef<Place> stream) {
  shardlib::for_each(stream, 1, CountOverflow{report_});
  if (scaler_ != nullptr) scaler_->adapt(report_, stream);
}

}  // namespace shardlib::detail
