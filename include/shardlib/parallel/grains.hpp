#pragma once

#include <shardlib/comm/arguments.hpp>
#include <shardlib/kernels/tree_sum.hpp>
#include <shardlib/tensor/mesh_layout.hpp>

#include <array>
#include <concepts>
#include <string_view>
#include <type_traits>

namespace shardlib {

/// The grains that one place along an axis holds. Grain g of G is `even_share(extent, g, G)` of a
/// dimension, whatever the degree, and a place holds an `even_share` of the grains.
class HeldGrains {
 public:
  /// The most grains that `parallel/` takes.
  static constexpr int most = detail::TreeSum::most_terms;

  /// `grains` is `Model::grains()`. With 0, each place has one grain, so one engine serves both.
  /// @throws UsageError if there are fewer grains than places, or more than `most`.
  HeldGrains(int grains, int place, int places) : total_{grains == 0 ? places : grains} {
    if (total_ < places || grains > most) {
      throw UsageError("cannot share ", grains, " grains among ", places,
                       " ranks. Use at least one for each rank, and at most ", most, '.');
    }
    held_ = even_share(total_, place, places);
  }

  /// The grains of all places.
  [[nodiscard]] int total() const { return total_; }
  /// How many this place holds, which is at least one.
  [[nodiscard]] int size() const { return static_cast<int>(held_.size()); }
  /// The number, among all grains, of this place's first.
  [[nodiscard]] int first() const { return static_cast<int>(held_.begin); }

  /// The part of a dimension that is this place's k-th grain. It may be empty.
  [[nodiscard]] Range run(Index extent, int k) const {
    return even_share(extent, first() + k, total_);
  }
  /// The part that is all of this place's grains. The first place's is the longest.
  [[nodiscard]] Range share(Index extent) const {
    return {run(extent, 0).begin, run(extent, size() - 1).end};
  }

 private:
  int total_;
  Range held_;
};

namespace detail {

template <class Arrays>
struct GrainArray {
  using Type = Arrays;
};

template <class Function>
  requires(!Elements<Function> && std::invocable<Function&, int>)
struct GrainArray<Function> {
  using Type = std::invoke_result_t<Function&, int>;
  static_assert(std::is_trivially_destructible_v<Type>,
                "shardlib: a grain's array must outlive the function that gives it; return a "
                "std::span, a TensorView or a reference, and not a copy of a container");
};

template <class Arrays>
using GrainElement = ElementOf<typename GrainArray<Arrays>::Type>;

}  // namespace detail

/// An array for each of a rank's grains: a function from k, which counts them from 0, to a view of
/// the k-th. A rank that has one grain may give the array itself.
template <class Arrays>
concept ElementsByGrain = Elements<typename detail::GrainArray<Arrays>::Type>;

/// The same, for arrays that are written.
template <class Arrays>
concept WritableElementsByGrain = WritableElements<typename detail::GrainArray<Arrays>::Type>;

namespace detail {

/// `ElementsByGrain` without their type.
class GrainArguments {
 public:
  void push_back(Argument const& array) { arrays_[size_++] = array; }

  [[nodiscard]] int size() const { return size_; }
  Argument const& operator[](int k) const { return arrays_[k]; }
  [[nodiscard]] Argument const* begin() const { return arrays_.data(); }
  [[nodiscard]] Argument const* end() const { return arrays_.data() + size_; }

 private:
  std::array<Argument, HeldGrains::most> arrays_{};
  int size_ = 0;
};

template <class Place, class Arrays>
GrainArguments by_grain(Arrays& arrays, int count, std::string_view what) {
  GrainArguments erased;
  if constexpr (Elements<Arrays>) {
    if (count != 1) {
      throw UsageError(what, " is one array, but there are ", count,
                       " grains here. Give a function from k to the k-th grain's array.");
    }
    erased.push_back(argument<Place>(arrays, what));
  } else {
    for (int k = 0; k < count; ++k) {
      auto&& array = arrays(k);
      erased.push_back(argument<Place>(array, what));
    }
  }
  return erased;
}

}  // namespace detail
}  // namespace shardlib
