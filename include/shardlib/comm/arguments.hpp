#pragma once

#include <shardlib/comm/transport.hpp>
#include <shardlib/core/dtype.hpp>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

// The checks that a collective makes before anything is queued.

namespace shardlib {
namespace detail {

template <class Array>
using ElementOf = std::remove_pointer_t<decltype(std::declval<Array&>().data())>;

}  // namespace detail

/// A `Buffer`, `TensorView`, `std::span`, `std::vector` or the like.
template <class Array>
concept Elements = requires(Array& array) { array.size(); } && Element<detail::ElementOf<Array>>;

template <class Array>
concept WritableElements = Elements<Array> && !std::is_const_v<detail::ElementOf<Array>>;

namespace detail {

/// An argument without its type.
struct Argument {
  void* data;
  Index count;
  DType dtype;

  [[nodiscard]] std::size_t bytes() const { return bytes_of(count, dtype); }
  [[nodiscard]] Argument part(Index first, Index length) const {
    return {advance(data, first, dtype), length, dtype};
  }
  operator Outgoing() const { return {data, bytes()}; }
  operator Incoming() const { return {data, bytes()}; }
};

template <class Place, class Array>
Argument argument(Array& array, std::string_view what) {
  using Value = std::remove_const_t<ElementOf<Array>>;
  Argument const erased{const_cast<Value*>(array.data()), static_cast<Index>(array.size()),
                        dtype_of<Value>};
  if (erased.count > 0) Place::require_accessible(erased.data, what);
  return erased;
}

template <class In, class Out>
constexpr bool check_same_dtype() {
  static_assert(dtype_of<ElementOf<In>> == dtype_of<ElementOf<Out>>,
                "shardlib: this collective needs the same dtype for its input and its output");
  return true;
}

inline void require_count(std::string_view what, Index count, Index expected,
                          std::string_view why) {
  if (count == expected) return;
  throw ShapeError(what, " has ", count, " elements, but needs ", expected, ": ", why, '.');
}

void require_rank(std::string_view what, int rank, int ranks);

inline bool overlap(Argument const& a, Argument const& b) {
  auto const address = [](Argument const& x) { return reinterpret_cast<std::uintptr_t>(x.data); };
  return a.count > 0 && b.count > 0 && address(a) < address(b) + b.bytes() &&
         address(b) < address(a) + a.bytes();
}

/// Throws unless `part` lies outside `whole`, or is exactly the run of it that starts at `first`.
void require_apart_or_in_place(std::string_view call, Argument const& whole, Argument const& part,
                               Index first);

/// Checks the arguments of an `exchange` on this rank of a group.
PairedCalls paired_calls(Argument const& out, std::optional<int> to, Argument const& in,
                         std::optional<int> from, int rank, int ranks);

/// Cuts `array` into one run for each rank.
template <class Piece>
void split_by_counts(std::string_view what, Argument const& array, std::span<Index const> counts,
                     std::span<Piece> pieces) {
  if (counts.size() != pieces.size()) {
    throw ShapeError(what, " has ", counts.size(), " counts. Give one for each of the ",
                     pieces.size(), " ranks.");
  }
  Index first = 0;
  for (std::size_t rank = 0; rank < counts.size(); ++rank) {
    if (counts[rank] < 0 || counts[rank] > array.count - first) {
      throw ShapeError(what, " has ", array.count, " elements, which cannot hold the counts [",
                       join(counts), "].");
    }
    pieces[rank] = array.part(first, counts[rank]);
    first += counts[rank];
  }
}

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/arguments.ipp>
#endif
