#pragma once

#include <shardlib/comm/arguments.hpp>
#include <shardlib/comm/host_channel.hpp>

#include <cstddef>
#include <optional>
#include <span>

namespace shardlib {

/// The sizes of a layer of experts. Every rank gives the same.
struct DispatchOptions {
  Index experts = 0;     ///< Of all ranks together. Each rank has an `even_share` of them.
  Index top_k = 0;       ///< How many experts each token goes to.
  Index width = 0;       ///< The elements in a token's row.
  Index max_tokens = 0;  ///< The most tokens that one rank routes at once.
  /// The most rows that one rank's experts take at once. Even routing sends about
  /// `max_tokens * top_k`, and none sends more than that from each rank.
  Index capacity = 0;
  /// The widest dtype of the arrays on the experts' side, which is what rows travel in.
  DType dtype = DType::float32;
  /// The rows of each expert from each source start on a multiple of this many, which gives
  /// products few shapes. The padding between them does not count against the capacity.
  Index alignment = 1;

  /// Compares every field.
  friend bool operator==(DispatchOptions const&, DispatchOptions const&) = default;
};

/// The rows that an array on the experts' side needs on each of `ranks`: the capacity, and the most
/// padding that the alignment can add.
/// @throws UsageError if a size is out of range.
[[nodiscard]] Index expert_buffer_rows(DispatchOptions const& options, int ranks);

/// The placement's memory that an `ExpertDispatcher` takes on each of `ranks`. On a GPU it has
/// CUB's scratch besides, which depends on the device.
/// @throws UsageError if a size is out of range.
[[nodiscard]] std::size_t dispatcher_bytes(DispatchOptions const& options, int ranks);

/// The placement's memory that an `ExpertRouting` takes.
/// @throws UsageError if a size is out of range.
[[nodiscard]] std::size_t routing_bytes(DispatchOptions const& options);

namespace detail {

/// The arguments of a call that moves rows, without their types.
struct ExpertArrays {
  char const* call;
  Argument tokens;
  Argument rows;
  std::optional<Argument> weights{};
  std::optional<Argument> kept{};
  std::optional<Argument> weight_gradient{};
};

/// The counts of all ranks, a shift for each key, and the four arrays of the sort.
std::size_t sorting_bytes(DispatchOptions const& options, int ranks);
/// The rows on their way, or else the products that make the weights' gradient.
std::size_t staging_bytes(DispatchOptions const& options, int ranks);

/// Collective. Throws on every rank if their options differ.
void agree_on(HostChannel const& host, DispatchOptions const& options);

/// Throws if there are too many ids, or if one names no expert.
void require_routable(DispatchOptions const& options, std::span<Index const> ids);

/// Collective. Throws on every rank if two that share their micro-batches give the same ids.
void require_unshared(HostChannel const& host, Lineage const& group, std::span<Index const> ids);

/// Throws unless the arrays suit a routing that sends `choices` rows and receives `rows`.
void require_fit(ExpertArrays const& arrays, DispatchOptions const& options, Index choices,
                 Index rows);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/dispatch_options.ipp>
#endif
