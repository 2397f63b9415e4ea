#pragma once

#include <shardlib/optim/gradients.hpp>
#include <shardlib/optim/optimizer.hpp>

#include <algorithm>
#include <array>
#include <span>
#include <tuple>
#include <vector>

namespace shardlib {
namespace detail {

/// Runs the phases of a step over the optimizers that share it.
template <class Place>
struct Stepper {
  using All = std::span<Optimizer<Place>* const>;
  using Stream = StreamRef<Place>;

  /// Lists optimizers, or pointers to them, in memory that the first one keeps.
  template <class Range>
  static All listed(Range&& range) {
    auto const address_of = [](auto& each) -> Optimizer<Place>* {
      if constexpr (requires { *each; }) {
        if (!each) throw UsageError("an optimizer of a step is null. Leave it out.");
        return &*each;
      } else {
        return &each;
      }
    };
    if (std::begin(range) == std::end(range))
      throw UsageError("a step has no optimizer. Give it at least one.");
    std::vector<Optimizer<Place>*>& all = address_of(*std::begin(range))->listed_;
    all.clear();
    for (auto& each : range) all.push_back(address_of(each));
    return all;
  }

  static PendingReport<Place> measure(All all, Norm norm, std::string_view label, Stream stream);
  static PendingReport<Place> apply(All all, ClipperRef<Place> const& clipper, Stream stream);
  static PendingReport<Place> discard(All all, Stream stream);

 private:
  static typename NormReducer<Place>::Terms terms_of(All all);
  static void clip(All all, ClipperRef<Place> const& clipper, Stream stream);
  /// Has a later call find out if a rank ends a step otherwise than its peers.
  static void imply(All all, std::string_view label);
  static void require_unspent(All all);
  static bool is_first_of_its_source(Optimizer<Place> const* optimizer, All all);
  static PendingReport<Place> end(All all, bool discards, Stream stream);
  static void require_no_common_tensor(All all);
  static void require_measured(Optimizer<Place> const& optimizer, Norm norm);
};

template <class Place>
std::array<Optimizer<Place>*, 1> pointers_to(Optimizer<Place>& one) {
  return {&one};
}

template <class First, class... Rest>
auto pointers_to(std::tuple<First&, Rest&...> const& several) {
  using Pointers = std::array<Optimizer<typename First::Place>*, 1 + sizeof...(Rest)>;
  return std::apply([](auto&... each) { return Pointers{&each...}; }, several);
}

template <class Range, class Place = typename std::remove_reference_t<
                           decltype(*std::begin(std::declval<Range&>()))>::Place>
std::span<Optimizer<Place>* const> pointers_to(Range& optimizers) {
  return Stepper<Place>::listed(optimizers);
}

template <class Range,
          class Place = typename std::remove_reference_t<
              decltype(**std::begin(std::declval<Range&>()))>::Place,
          class = void>
std::span<Optimizer<Place>* const> pointers_to(Range& pointers) {
  return Stepper<Place>::listed(pointers);
}

}  // namespace detail

/// The placement of one optimizer, or of several as `step` takes them.
template <class Optimizers>
using PlaceOf = typename std::remove_pointer_t<typename decltype(detail::pointers_to(
    std::declval<Optimizers&>()))::value_type>::Place;

/// Collective. Finds the norm of the mean gradient, and whether the step must be skipped. It
/// changes no parameter. `apply` or `discard` comes next, on the same stream. See `step`.
template <class Optimizers, class Place = PlaceOf<Optimizers>>
PendingReport<Place> measure(Optimizers&& optimizers, Norm norm, StreamRef<Place> stream = {}) {
  return detail::Stepper<Place>::measure(detail::pointers_to(optimizers), norm, to_string(norm),
                                         stream);
}

/// Collective. The same, for the L2 norm.
template <class Optimizers, class Place = PlaceOf<Optimizers>>
PendingReport<Place> measure(Optimizers&& optimizers, StreamRef<Place> stream = {}) {
  return shardlib::measure(optimizers, Norm::l2, stream);
}

/// Collective. Unscales, clips and updates in one pass, unless the step must be skipped, and clears
/// the gradients. It takes the optimizers and the stream that `measure` had. See `step`.
/// @throws UsageError unless `measure` has found the clip's kind of norm for these gradients.
template <class Optimizers, class C, class Place = PlaceOf<Optimizers>>
PendingReport<Place> apply(Optimizers&& optimizers, C&& clip, StreamRef<Place> stream = {}) {
  return detail::Stepper<Place>::apply(detail::pointers_to(optimizers),
                                       detail::ClipperRef<Place>{clip}, stream);
}

/// Collective. Clears the gradients without updating, in the order of `stream`. After a `measure`,
/// the loss scaler still hears of an overflow. See `step`.
template <class Optimizers, class Place = PlaceOf<Optimizers>>
PendingReport<Place> discard(Optimizers&& optimizers, StreamRef<Place> stream = {}) {
  return detail::Stepper<Place>::discard(detail::pointers_to(optimizers), stream);
}

/// Collective. `measure`, then `apply`, on one stream. `clip` is a `GradientClipper`, such as
/// `Clip<L2>{1.0}` or `NoClip{}`. If it throws, the gradients are discarded.
///
/// Each of these calls takes one optimizer, or several, which then share one norm, one clip and one
/// skip: `std::tie` of them, or any range of them or of pointers to them, as for a model in parts.
/// The report is the first one's. Optimizers of one model may also step one after the other: its
/// gradients stay until the last has had them.
///
/// The host waits for a GPU only under `error_if_nonfinite`, where a
/// clipper asks for a norm, and when the kind of norm changes. The kind starts as L2.
template <class Optimizers, class C, class Place = PlaceOf<Optimizers>>
PendingReport<Place> step(Optimizers&& optimizers, C&& clip, StreamRef<Place> stream = {}) {
  detail::ClipperRef<Place> const clipper{clip};
  auto const all = detail::pointers_to(optimizers);
  detail::Stepper<Place>::measure(all, clipper.norm, clipper.label.data(), stream);
  return detail::Stepper<Place>::apply(all, clipper, stream);
}

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/step.ipp>
#endif
