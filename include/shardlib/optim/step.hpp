#pragma once

#include <shardlib/optim/optimizer.hpp>

#include <tuple>
#include <type_traits>

// A step is `measure`, then `apply` or `discard`, on one stream. All are collective. Each takes one
// optimizer, or `std::tie` of several, which then share one norm, one clip and one skip. Several
// must not hold the same tensor. The report is the first one's.

namespace shardlib {
namespace detail {

template <class T>
auto as_tuple(T& optimizers) {
  if constexpr (requires { std::get<0>(optimizers); }) {
    return optimizers;
  } else {
    return std::tie(optimizers);
  }
}

template <class Optimizers>
using StreamOf = StreamRef<typename std::remove_reference_t<
    std::tuple_element_t<0, decltype(as_tuple(std::declval<Optimizers&>()))>>::Place>;

struct Stepper {
  /// Each list is sorted.
  static void require_apart(std::span<std::vector<TensorInfo const*>* const> lists) {
    for (; lists.size() > 1; lists = lists.subspan(1)) {
      for (auto const* const other : lists.subspan(1)) {
        for (TensorInfo const* const tensor : *lists.front()) {
          if (!std::ranges::binary_search(*other, tensor)) continue;
          throw UsageError("two optimizers of one step hold ", quote(tensor->name),
                           ". Give each its own tensors with `only`.");
        }
      }
    }
  }

  template <class Stream, class... Each>
  static auto measure(std::tuple<Each&...> all, Stream stream, std::string_view label) {
    std::apply(
        [&](auto&... each) {
          require_apart(std::array{&each.tensors_...});
          shardlib::for_each(stream, 1,
                             Conclude<sizeof...(Each)>{{each.measure(stream, label)...}});
          (each.last_use_.record(stream), ...);
        },
        all);
    return std::get<0>(all).meter_.pending(stream);
  }

  /// Without `clip`, it discards.
  template <class Stream, class... Each>
  static auto finish(std::tuple<Each&...> all, ClipRule const* clip, Stream stream) {
    std::apply(
        [&](auto&... each) {
          if (clip != nullptr) {
            (each.require_measured(), ...);
            (each.update(*clip, stream), ...);
          }
          (each.end_step(clip != nullptr, stream), ...);
        },
        all);
    return std::get<0>(all).meter_.pending(stream);
  }
};

}  // namespace detail

/// Finds the norm of the mean gradient, and whether the step must be skipped. It changes nothing.
template <class Optimizers>
auto measure(Optimizers&& optimizers, detail::StreamOf<Optimizers> stream = {}) {
  return detail::Stepper::measure(detail::as_tuple(optimizers), stream, "the gradient norm");
}

/// Clips and updates in one pass, unless the step must be skipped, and clears the gradients.
template <class Optimizers>
auto apply(Optimizers&& optimizers, detail::ClipRule clip,
           detail::StreamOf<Optimizers> stream = {}) {
  return detail::Stepper::finish(detail::as_tuple(optimizers), &clip, stream);
}

/// Clears the gradients without updating.
template <class Optimizers>
auto discard(Optimizers&& optimizers, detail::StreamOf<Optimizers> stream = {}) {
  return detail::Stepper::finish(detail::as_tuple(optimizers), nullptr, stream);
}

/// `measure`, then `apply`. `clip` is a `Clip` or `NoClip`.
template <class Optimizers>
auto step(Optimizers&& optimizers, detail::ClipRule clip,
          detail::StreamOf<Optimizers> stream = {}) {
  detail::Stepper::measure(detail::as_tuple(optimizers), stream, clip.label().data());
  return shardlib::apply(optimizers, clip, stream);
}

}  // namespace shardlib
