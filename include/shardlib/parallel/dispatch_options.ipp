#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/kernels/expert_choices.hpp>
#include <shardlib/parallel/dispatch_options.hpp>
#include <shardlib/parallel/expert_keys.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <algorithm>
#include <array>
#include <limits>

namespace shardlib {
namespace detail {

SHARDLIB_BODY Index most_padding(DispatchOptions const& options, int ranks) {
  return ExpertKeys{options.experts, ranks}.count() * (options.alignment - 1);
}

SHARDLIB_BODY void require_sound(DispatchOptions const& options, int ranks) {
  constexpr Index most = std::numeric_limits<std::int32_t>::max();
  auto const require = [](std::string_view name, Index value, Index limit) {
    if (value >= 1 && value <= limit) return;
    throw UsageError("DispatchOptions::", name, " is ", value, ". Set it from 1 to ", limit, '.');
  };
  if (ranks < 1) throw UsageError("experts need at least one rank, not ", ranks, '.');
  require("experts", options.experts, Index{1} << 20);
  require("top_k", options.top_k, options.experts);
  require("width", options.width, Index{1} << 24);
  require("max_tokens", options.max_tokens, most / options.top_k);
  require("alignment", options.alignment, 1024);
  require("capacity", options.capacity, most - most_padding(options, ranks));
  if (!is_training_dtype(options.dtype)) {
    throw UsageError("DispatchOptions::dtype is ", options.dtype,
                     ". Give float32, bfloat16 or float16.");
  }
}

SHARDLIB_BODY std::size_t sorting_bytes(DispatchOptions const& options, int ranks) {
  Index const keys = ExpertKeys{options.experts, ranks}.count();
  return bytes_of((keys + 1) * ranks + keys + 4 * options.max_tokens * options.top_k, DType::int32);
}

SHARDLIB_BODY std::size_t staging_bytes(DispatchOptions const& options, int ranks) {
  Index const choices = options.max_tokens * options.top_k;
  return std::max(bytes_of(choices * ceil_div(options.width, reduced_tile), DType::float32),
                  ranks == 1 ? 0 : bytes_of(choices * options.width, options.dtype));
}

SHARDLIB_BODY void agree_on(HostChannel const& host, DispatchOptions const& options) {
  host.agree(
      "an ExpertDispatcher",
      concat("experts ", options.experts, "\ntop_k ", options.top_k, "\nwidth ", options.width,
             "\nmax_tokens ", options.max_tokens, "\ncapacity ", options.capacity, "\ndtype ",
             options.dtype, "\nalignment ", options.alignment));
}

SHARDLIB_BODY void require_routable(DispatchOptions const& options, std::span<Index const> ids) {
  Index const tokens = std::ssize(ids) / options.top_k;
  if (std::ssize(ids) % options.top_k != 0) {
    throw ShapeError("a routing has ", ids.size(), " ids. Give ", options.top_k,
                     " for each token, as top_k says.");
  }
  if (tokens > options.max_tokens) {
    throw ShapeError("a routing has ", tokens, " tokens, but max_tokens is ", options.max_tokens,
                     ". Raise that.");
  }
  for (Index i = 0; i < std::ssize(ids); ++i) {
    if (ids[i] >= 0 && ids[i] < options.experts) continue;
    throw UsageError("token ", i / options.top_k, " is routed to expert ", ids[i],
                     ", but there are ", options.experts, " experts. Choose from 0 to ",
                     options.experts - 1, ", even where the router's scores are not finite.");
  }
}

SHARDLIB_BODY void require_unshared(HostChannel const& host, Lineage const& group,
                                    std::span<Index const> ids) {
  std::uint64_t hash = ids.size();
  for (Index const id : ids) hash = mix(hash, static_cast<std::uint64_t>(id));
  std::vector<std::uint64_t> const hashes = host.all_gather("a first routing", hash);
  host.together("a first routing", [&] {
    auto const& sharers = RankStatus::of(group).batch_sharers;
    for (int rank = 0; rank < host.size() && !ids.empty(); ++rank) {
      if (rank == host.rank() || hashes[rank] != hash) continue;
      if (std::ranges::find(sharers, group.job_rank(rank)) == sharers.end()) continue;
      throw UsageError("ranks ", group.job_rank(host.rank()), " and ", group.job_rank(rank),
                       " share a micro-batch and both send its tokens to the experts, whose "
                       "gradients would count it more than once. Name the expert axis in "
                       "`data_axes`, so that each of its ranks has data of its own.");
    }
  });
}

SHARDLIB_BODY void require_fit(ExpertArrays const& arrays, DispatchOptions const& options,
                               Index choices, Index rows) {
  if (size_of(arrays.rows.dtype) > size_of(options.dtype)) {
    throw UsageError(arrays.call, " has the experts' rows in ", arrays.rows.dtype,
                     ", but DispatchOptions::dtype is ", options.dtype, ". Give it the widest.");
  }
  if (arrays.rows.count < rows * options.width) {
    throw ShapeError(arrays.call, " has room for ", arrays.rows.count / options.width,
                     " of the experts' rows, but the routing has ", rows,
                     ". Give it as many as expert_buffer_rows says.");
  }
  struct Need {
    char const* name;
    std::optional<Argument> array;
    Index count;
  };
  std::array const needs{
      Need{"the experts' rows", arrays.rows.part(0, rows * options.width), rows * options.width},
      Need{"the tokens' rows", arrays.tokens, choices / options.top_k * options.width},
      Need{"the weights", arrays.weights, choices},
      Need{"the kept rows", arrays.kept, choices * options.width},
      Need{"the weights' gradients", arrays.weight_gradient, choices}};
  for (Need const& need : needs) {
    if (!need.array) continue;
    Argument const array = *need.array;
    if (array.count != need.count) {
      throw ShapeError(need.name, " of ", arrays.call, " have ", array.count,
                       " elements, but the routing's ", choices / options.top_k, " tokens need ",
                       need.count, '.');
    }
    for (Need const& earlier : std::span{needs.data(), &need}) {
      if (!earlier.array || !overlap(*earlier.array, array)) continue;
      throw UsageError(need.name, " of ", arrays.call, " overlap ", earlier.name,
                       ". Keep them apart.");
    }
  }
}

}  // namespace detail

SHARDLIB_BODY Index expert_buffer_rows(DispatchOptions const& options, int ranks) {
  detail::require_sound(options, ranks);
  return options.capacity + detail::most_padding(options, ranks);
}

SHARDLIB_BODY std::size_t dispatcher_bytes(DispatchOptions const& options, int ranks) {
  detail::require_sound(options, ranks);
  return detail::bytes_of(options.experts, DType::int32) + detail::sorting_bytes(options, ranks) +
         detail::staging_bytes(options, ranks);
}

SHARDLIB_BODY std::size_t routing_bytes(DispatchOptions const& options) {
  detail::require_sound(options, 1);
  return static_cast<std::size_t>(options.max_tokens * options.top_k) *
         sizeof(detail::ExpertChoice);
}

}  // namespace shardlib
