#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/tensor/shard.hpp>

#include <functional>
#include <span>

// Borrowed sources without their types, so that what works on them compiles once for each
// placement.

namespace shardlib::detail {

/// A `ShardSource` that has a `group()`.
template <class Place>
struct ShardsRef {
  using Call = std::function<void(StreamRef<Place>)>;

  template <ShardSource Source>
  ShardsRef(Source& source)
      : address{&source},
        group{source.group()},
        shards{source.shards()},
        begin_access{[&source](StreamRef<Place> stream) { source.begin_access(stream); }},
        end_write{[&source](StreamRef<Place> stream) { source.end_write(stream); }} {}

  /// Tells whether two are of one source.
  void const* address;
  Group<Place> group;

  std::span<Shard const> shards;
  Call begin_access;
  Call end_write;
};

template <class Place>
struct ParameterRef : ShardsRef<Place> {
  template <ParameterSource Source>
  ParameterRef(Source& source) : ParameterRef{source, source.parameters()} {}

  /// For a source that has the rest of a `ParameterSource`.
  template <class Source>
  ParameterRef(Source& source, std::span<Parameter const> dense)
      : ShardsRef<Place>{source},
        parameters{dense},
        totals{[&source] { return source.totals(); }},
        end_update{[&source](StreamRef<Place> stream) { source.end_update(stream); }},
        clear_gradients{[&source](StreamRef<Place> stream) { source.clear_gradients(stream); }} {
    if constexpr (requires { source.gradient_version(); }) {
      gradient_version = [&source] { return source.gradient_version(); };
    }
    if constexpr (requires { source.has_pending_gradients(); }) {
      has_pending_gradients = [&source] { return source.has_pending_gradients(); };
    }
  }

  std::span<Parameter const> parameters;
  std::function<Totals const*()> totals;
  typename ShardsRef<Place>::Call end_update;
  typename ShardsRef<Place>::Call clear_gradients;
  std::function<Index()> gradient_version = [] { return Index{0}; };
  std::function<bool()> has_pending_gradients = [] { return false; };
};

}  // namespace shardlib::detail
