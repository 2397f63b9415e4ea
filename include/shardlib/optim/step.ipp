#pragma once

#include <shardlib/optim/step.hpp>

namespace shardlib::detail {

template <class Place>
PendingReport<Place> Stepper<Place>::measure(All all, Norm norm, std::string_view label,
                                             Stream stream) {
  require_no_common_tensor(all);
  require_unspent(all);
  Optimizer<Place>& first = *all.front();
  auto const terms = terms_of(all);
  for (Optimizer<Place> const* const each : all) each->require_unscaled(terms);
  TraceSpan const span = first.group().trace(Activity::update, "measure", {}, stream);
  auto const part_at = [&](std::size_t i) {
    Optimizer<Place>& each = *all[i];
    return typename NormReducer<Place>::Part{
        &each, &each.source_, mix(each.rates_.hash(), static_cast<std::uint64_t>(each.number_))};
  };
  auto const measure_one = [&](std::size_t i) {
    all[i]->begin_update(stream);
    if (is_first_of_its_source(all[i], all)) all[i]->source_.begin_update(stream);
    return all[i]->measure(norm, stream);
  };
  first.reduce(all.size(), part_at, measure_one, terms, norm, label, stream);
  for (Optimizer<Place>* const each : all) {
    each->measured_ = {each->source_.gradient_version(), norm};
    each->end_update(stream);
  }
  return first.pending(stream);
}

template <class Place>
void Stepper<Place>::clip(All all, ClipperRef<Place> const& clipper, Stream stream) {
  Optimizer<Place>& first = *all.front();
  auto const list = [&] {
    std::vector<Parameter> parameters;
    for (Optimizer<Place> const* const each : all)
      for (Parameter const& parameter : each->dense_parameters()) parameters.push_back(parameter);
    return parameters;
  };
  try {
    first.run(clipper, list, stream);
  } catch (...) {
    // Gradients that are half clipped must never reach an update.
    ignoring_errors([&] { discard(all, stream); });
    throw;
  }
  for (Optimizer<Place>* const each : all.subspan(1))
    Place::copy(&each->report()->clip_factor, &first.report()->clip_factor, sizeof(double), stream);
}

template <class Place>
PendingReport<Place> Stepper<Place>::apply(All all, ClipperRef<Place> const& clipper,
                                           Stream stream) {
  for (Optimizer<Place> const* const each : all) require_measured(*each, clipper.norm);
  imply(all, clipper.label.data());
  TraceSpan const span = all.front()->group().trace(Activity::update, "update", {}, stream);
  clip(all, clipper, stream);
  for (Optimizer<Place>* const each : all) {
    each->advance(stream);
    each->update(stream);
    each->count_overflow(stream);
    each->announce(stream);
  }
  for (Optimizer<Place>* const each : all) {
    if (!is_first_of_its_source(each, all)) continue;
    SourceStatus& status = *each->source_.status();
    // The update has not refreshed what it left alone, where a caller may have written.
    bool const is_open = status.access == SourceStatus::Access::open;
    each->source_.end_update(stream);
    if (!is_open) status.access = SourceStatus::Access::none;
  }
  return clipper.checked(end(all, false, stream));
}

template <class Place>
PendingReport<Place> Stepper<Place>::discard(All all, Stream stream) {
  imply(all, "a discard");
  for (Optimizer<Place>* const each : all) {
    each->begin_update(stream);
    shardlib::for_each(stream, 1, MarkSkipped{each->report()});
    if (each->measured_) each->count_overflow(stream);
    // What another optimizer has applied stands.
    if (each->source_.status()->awaited == nullptr) each->announce(stream);
  }
  return end(all, true, stream);
}

template <class Place>
auto Stepper<Place>::terms_of(All all) -> typename NormReducer<Place>::Terms {
  typename NormReducer<Place>::Terms terms;
  for (Optimizer<Place> const* const each : all) each->add_terms(terms);
  return terms;
}

template <class Place>
void Stepper<Place>::imply(All all, std::string_view label) {
  all.front()->group().imply(label);
}

template <class Place>
void Stepper<Place>::require_unspent(All all) {
  bool are_robbed = true;
  for (Optimizer<Place> const* const each : all) {
    SourceStatus const& status = *each->source_.status();
    require_same_ranks(all.front()->group(), each->group());
    status.require_own_weights("step");
    if (each->has_stepped && status.awaited != nullptr) {
      throw UsageError("this optimizer has had these gradients already, and that of ",
                       quote(status.awaited->name),
                       " has not. Call `step` or `discard` for that one.");
    }
    auto const is_of_it = [&](auto const* other) {
      return other->source_.status().get() == &status;
    };
    bool const steps_alone = each == all.front() && std::ranges::all_of(all, is_of_it);
    if (steps_alone && status.compare_weights) status.compare_weights();
    are_robbed &= each->is_robbed && !status.has_gradients;
  }
  if (!are_robbed) return;
  throw UsageError(
      "another optimizer's `step` or `discard` has cleared this one's gradients. Give each its own "
      "tensors with `only`, and discard last.");
}

template <class Place>
bool Stepper<Place>::is_first_of_its_source(Optimizer<Place> const* optimizer, All all) {
  auto const shares_source = [&](auto const* other) {
    return other->source_.address() == optimizer->source_.address();
  };
  return *std::ranges::find_if(all, shares_source) == optimizer;
}

template <class Place>
PendingReport<Place> Stepper<Place>::end(All all, bool discards, Stream stream) {
  Optimizer<Place>& first = *all.front();
  StepReport const* const verdict = first.measured_ ? first.report() : nullptr;
  for (Optimizer<Place>* const each : all) each->has_stepped = true;
  for (Optimizer<Place>* const each : all) each->source_.status()->end_step(discards);
  for (Optimizer<Place>* const each : all) {
    if (each->source_.status()->awaited == nullptr) {
      SourceStatus::Access const access = each->source_.status()->access;
      each->source_.clear_gradients(stream);
      each->source_.status()->access = access;
      each->source_.status()->forget_gradients();
    }
    each->measured_.reset();
  }
  if (LossScaler<Place>* const scaler = terms_of(all).scaler) {
    for (Optimizer<Place>* const each : all.subspan(1)) each->vote(*scaler);
    first.adapt_scale(*scaler, verdict, stream);
  }
  for (Optimizer<Place>* const each : all) each->end_update(stream);
  return first.pending(stream);
}

template <class Place>
void Stepper<Place>::require_no_common_tensor(All all) {
  for (; all.size() > 1; all = all.subspan(1)) {
    for (Optimizer<Place> const* const other : all.subspan(1)) {
      for (TensorInfo const* const tensor : all.front()->tensors) {
        if (!std::ranges::binary_search(other->tensors, tensor)) continue;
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
