#pragma once

#include <shardlib/comm/group.hpp>

#include <doctest/doctest.h>

#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend.hpp"

// A suite that uses only this header runs unchanged on every back end: the CPU, the CUDA double and
// a real GPU. The include path picks the "backend.hpp" that defines `test::Place`.

namespace test {

using sl::Index;
using Group = sl::Group<Place>;
using Stream = sl::StreamRef<Place>;

/// The numbers of ranks that this back end tries.
std::vector<int> rank_counts();

/// Runs `body` on that many ranks, once in each of the back end's configurations: kinds of rank,
/// sizes of chunk, schedules. Ranks may be processes. Use CHECK in them, and never REQUIRE.
void on_ranks(int ranks, std::function<void(Group&)> const& body);

/// The same, in the first configuration only.
void once_on_ranks(int ranks, std::function<void(Group&)> const& body);

/// Whether this thread is in code that stands in for hardware, whose allocations do not count.
bool is_inside_backend();

inline void on_each_rank_count(std::function<void(Group&)> const& body) {
  for (int const ranks : rank_counts()) on_ranks(ranks, body);
}

template <class T>
void upload(Group const& group, T* to, std::vector<T> const& values) {
  Place::copy(to, values.data(), values.size() * sizeof(T), group.stream());
}

/// A copy of `values` in the placement's memory, ready on the group's stream.
template <class T>
sl::Buffer<T, Place> upload(Group const& group, std::vector<T> const& values) {
  sl::Buffer<T, Place> buffer{std::ssize(values), group.stream()};
  upload(group, buffer.data(), values);
  return buffer;
}

/// What the group's stream leaves at `data`.
template <class T>
std::vector<T> download(Group const& group, T const* data, Index count) {
  std::vector<T> values(static_cast<std::size_t>(count));
  sl::detail::read_back(group, values.data(), data, values.size() * sizeof(T), group.stream());
  return values;
}

template <class Array>
auto download(Group const& group, Array const& array) {
  return download(group, array.data(), static_cast<Index>(array.size()));
}

}  // namespace test

#include "support/checks.hpp"
