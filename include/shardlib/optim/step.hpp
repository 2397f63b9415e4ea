#pragma once

#include <shardlib/optim/clip_policy.hpp>
#include <shardlib/optim/optimizer.hpp>

#include <algorithm>
#include <array>
#include <span>
#include <tuple>
#include <vector>

namespace shardlib {
namespace detail {

template <class Place>
std::array<Optimizer<Place>*, 1> pointers_to(Optimizer<Place>& one) {
  return {&one};
}

template <class First, class... Rest>
auto pointers_to(std::tuple<First&, Rest&...> const& several) {
  using Pointers = std::array<Optimizer<typename First::Place>*, 1 + sizeof...(Rest)>;
  return std::apply([](auto&... each) { return Pointers{&each...}; }, several);
}

template <class Place>
std::span<Optimizer<Place>* const> pointers_to(std::vector<Optimizer<Place>*> const& several) {
  if (several.empty()) throw UsageError("a step has no optimizer. Give it at least one.");
  return several;
}

template <class Optimizers>
using PlaceOf = typename std::remove_pointer_t<typename decltype(pointers_to(
    std::declval<Optimizers&>()))::value_type>::Place;

template <class Place>
struct Stepper {
  using All = std::span<Optimizer<Place>* const>;
  using Stream = StreamRef<Place>;

  static PendingReport<Place> measure(All all, Norm norm, std::string_view label, Stream stream);

  template <class Policy>
  static PendingReport<Place> apply(All all, Policy const& clip, Stream stream) {
    auto const decide = [&](StepReport* report) {
      shardlib::for_each(stream, 1, DecideClip<Policy>{clip, report, nullptr});
    };
    return checked_for(clip, update(all, clip.norm(), label_of(clip).data(), decide, stream));
  }

  /// `decide` queues the writing of a report's clip factor.
  static PendingReport<Place> update(All all, Norm norm, std::string_view label,
                                     Callback<void(StepReport*)> decide, Stream stream);
  static PendingReport<Place> discard(All all, Stream stream);

  // For the trainer.
  static LossScaler<Place>* scaler_of(All all) { return terms_of(all).scaler; }
  static Group<Place> const* stages_of(All all) { return terms_of(all).stages; }
  static ParameterRef<Place> const& source_of(Optimizer<Place> const* optimizer) {
    return optimizer->source_;
  }
  static void schedule(Optimizer<Place>& optimizer, HostRates::Rate rate) {
    optimizer.rates_.schedule(rate);
  }

 private:
  static typename NormReducer<Place>::Terms terms_of(All all);
  /// So that a rank which ends a step otherwise than its peers is found out.
  static void imply(All all, std::string_view label);
  static void require_unspent(All all);
  static bool is_first_of_its_source(Optimizer<Place> const* optimizer, All all);
  static PendingReport<Place> end(All all, bool discards, Stream stream);
  static void require_no_common_tensor(All all);
  static void require_measured(Optimizer<Place> const& optimizer, Norm norm);
};

}  // namespace detail

/// Collective. Finds the norm of the mean gradient, and whether the step must be skipped. It
/// changes no parameter. `apply` or `discard` comes next, on the same stream. See `step`.
template <class Optimizers, class Place = detail::PlaceOf<Optimizers>>
PendingReport<Place> measure(Optimizers&& optimizers, Norm norm, StreamRef<Place> stream = {}) {
  return detail::Stepper<Place>::measure(detail::pointers_to(optimizers), norm, to_string(norm),
                                         stream);
}

/// Collective. The same, for the L2 norm.
template <class Optimizers, class Place = detail::PlaceOf<Optimizers>>
PendingReport<Place> measure(Optimizers&& optimizers, StreamRef<Place> stream = {}) {
  return shardlib::measure(optimizers, Norm::l2, stream);
}

/// Collective. Unscales, clips and updates in one pass, unless the step must be skipped, and clears
/// the gradients. It takes the optimizers and the stream that `measure` had. See `step`.
/// @throws UsageError unless `measure` has found the clip's kind of norm for these gradients.
template <class Optimizers, class Policy, class Place = detail::PlaceOf<Optimizers>>
PendingReport<Place> apply(Optimizers&& optimizers, Policy const& clip,
                           StreamRef<Place> stream = {}) {
  detail::validate_clip(clip);
  return detail::Stepper<Place>::apply(detail::pointers_to(optimizers), clip, stream);
}

/// Collective. Clears the gradients without updating, in the order of `stream`. After a `measure`,
/// the loss scaler still hears of an overflow. See `step`.
template <class Optimizers, class Place = detail::PlaceOf<Optimizers>>
PendingReport<Place> discard(Optimizers&& optimizers, StreamRef<Place> stream = {}) {
  return detail::Stepper<Place>::discard(detail::pointers_to(optimizers), stream);
}

/// Collective. `measure`, then `apply`, on one stream. `clip` is a `ClipPolicy`, such as
/// `Clip<L2>{1.0}` or `NoClip{}`.
///
/// Each of these calls takes one optimizer, or several, which then share one norm, one clip and one
/// skip: `std::tie` of them, or a vector of pointers. The report is the first one's.
/// Optimizers of one model may also step one after the other: its gradients stay until the last has
/// had them.
///
/// The host waits for a GPU only under `error_if_nonfinite`, for a sparse optimizer, and when the
/// kind of norm changes. The kind starts as L2.
template <class Optimizers, class Policy, class Place = detail::PlaceOf<Optimizers>>
PendingReport<Place> step(Optimizers&& optimizers, Policy const& clip,
                          StreamRef<Place> stream = {}) {
  static_assert(detail::check_clip<Policy>());
  detail::validate_clip(clip);
  auto const all = detail::pointers_to(optimizers);
  detail::Stepper<Place>::measure(all, clip.norm(), detail::label_of(clip).data(), stream);
  return detail::Stepper<Place>::apply(all, clip, stream);
}

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/step.ipp>
#endif
