#pragma once

#include <shardlib/optim/step.hpp>

namespace shardlib::detail {

template <class Place>
PendingReport<Place> Stepper<Place>::measure(All all, Norm norm, std::string_view label,
                                             Stream stream) {
  require_no_common_tensor(all);
  Optimizer<Place>& first = *all.front();
  Span const span = traced(first.group(), Activity::update, "measure", {}, stream);

  for (Optimizer<Place>* const each : all) {
    each->begin_access(stream);
    if (is_first_of_its_source(each, all)) each->source_.begin_access(stream);
    Reading const reading{each->measure(norm, label, stream), each->source_.totals()};
    first.add(reading, norm, each == &first, stream);
  }
  first.hear_other_stages(norm, stream);
  for (Optimizer<Place>* const each : all) {
    first.conclude(norm, each->source_.totals(), each->report(), stream);
    each->measured_ = {each->source_.gradient_version(), norm};
    each->end_write(stream);
  }
  return first.pending(stream);
}

template <class Place>
PendingReport<Place> Stepper<Place>::update(All all, Norm norm, Callback<void(StepReport*)> decide,
                                            Stream stream) {
  for (Optimizer<Place> const* const each : all) require_measured(*each, norm);
  Span const span = traced(all.front()->group(), Activity::update, "update", {}, stream);
  for (Optimizer<Place>* const each : all) {
    decide(each->report());
    each->advance(stream);
    each->update(stream);
  }
  all.front()->close(stream);
  for (Optimizer<Place>* const each : all) {
    if (is_first_of_its_source(each, all)) each->source_.end_update(stream);
  }
  return end(all, stream);
}

template <class Place>
PendingReport<Place> Stepper<Place>::discard(All all, Stream stream) {
  for (Optimizer<Place>* const each : all) {
    each->begin_access(stream);
    shardlib::for_each(stream, 1, MarkSkipped{each->report()});
  }
  if (all.front()->measured_) all.front()->close(stream);
  return end(all, stream);
}

template <class Place>
bool Stepper<Place>::is_first_of_its_source(Optimizer<Place> const* optimizer, All all) {
  auto const shares_source = [&](auto const* other) {
    return other->source_.address == optimizer->source_.address;
  };
  return *std::ranges::find_if(all, shares_source) == optimizer;
}

template <class Place>
PendingReport<Place> Stepper<Place>::end(All all, Stream stream) {
  for (Optimizer<Place>* const each : all) {
    each->source_.clear_gradients(stream);
    each->measured_.reset();
    each->end_write(stream);
  }
  return all.front()->pending(stream);
}

template <class Place>
void Stepper<Place>::require_no_common_tensor(All all) {
  for (; all.size() > 1; all = all.subspan(1)) {
    for (Optimizer<Place> const* const other : all.subspan(1)) {
      for (TensorInfo const* const tensor : all.front()->tensors_) {
        if (!std::ranges::binary_search(other->tensors_, tensor)) continue;
        throw UsageError("two optimizers of one step hold ", quote(tensor->name),
                         ". Give each its own tensors with `only`.");
      }
    }
  }
}

template <class Place>
void Stepper<Place>::require_measured(Optimizer<Place> const& optimizer, Norm norm) {
  auto const& measured = optimizer.measured_;
  if (measured && measured->gradient_version == optimizer.source_.gradient_version() &&
      measured->norm == norm) {
    return;
  }
  throw UsageError("`apply` needs the ", norm,
                   " norm. Call `measure` first, after the last backward pass, or call `step`.");
}

}  // namespace shardlib::detail
