#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/core/scope.hpp>
#include <shardlib/tensor/shard.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <span>

// Borrowed sources without their types, so that what works on them compiles once for each
// placement.

namespace shardlib::detail {

/// A call on a borrowed source. Unlike a `std::function`, it costs a build almost nothing.
template <class Result, class... Arguments>
struct SourceCall {
  Result operator()(Arguments... arguments) const { return call(source, arguments...); }

  void const* source;
  Result (*call)(void const*, Arguments...);
};

template <class Source>
Source& source_at(void const* address) {
  return *static_cast<Source*>(const_cast<void*>(address));
}

/// A `ShardSource` that has a `group()`.
template <class Place>
struct ShardsRef {
  using Stream = StreamRef<Place>;

  template <ShardSource Source>
  ShardsRef(Source& source)
      : address{&source},
        group{source.group()},
        shards{source.shards()},
        status{status_for(source)},
        begin_access_{address,
                      [](void const* at, Stream on) { source_at<Source>(at).begin_access(on); }},
        end_write_{address,
                   [](void const* at, Stream on) { source_at<Source>(at).end_write(on); }} {}

  /// A source samples its weights when an access opens, to find a write that is never ended. That
  /// is worth its cost only if `caller_may_write` next.
  void begin_access(Stream stream, bool caller_may_write = false) const {
    SourceStatus::Access const access = status->access;
    Scope const restore{[&] { status->access = access; }};
    if (!caller_may_write) status->access = SourceStatus::Access::open;
    begin_access_(stream);
  }
  /// The library's writes use no gradient up.
  void end_write(Stream stream) const {
    SourceStatus::Spender const spender = status->spender;
    end_write_(stream);
    status->spender = spender;
  }

  /// Tells whether two are of one source.
  void const* address;
  Group<Place> group;

  std::span<Shard const> shards;
  std::shared_ptr<SourceStatus> status;

 private:
  SourceCall<void, Stream> begin_access_;
  SourceCall<void, Stream> end_write_;
};

template <class Place>
struct ParameterRef : ShardsRef<Place> {
  using Stream = StreamRef<Place>;

  template <ParameterSource Source>
  ParameterRef(Source& source) : ParameterRef{source, source.parameters()} {}

  /// For a source that has the rest of a `ParameterSource`.
  template <class Source>
  ParameterRef(Source& source, std::span<Parameter const> dense)
      : ShardsRef<Place>{source},
        parameters{dense},
        totals{&source,
               [](void const* at) -> Totals const* { return source_at<Source>(at).totals(); }},
        end_update{&source,
                   [](void const* at, Stream on) { source_at<Source>(at).end_update(on); }},
        clear_gradients{
            &source, [](void const* at, Stream on) { source_at<Source>(at).clear_gradients(on); }} {
    if constexpr (requires { source.gradient_version(); }) {
      gradient_version = {&source, [](void const* at) -> Index {
                            return source_at<Source>(at).gradient_version();
                          }};
    }
    if constexpr (requires { source.has_pending_gradients(); }) {
      has_pending_gradients = {&source, [](void const* at) -> bool {
                                 return source_at<Source>(at).has_pending_gradients();
                               }};
    }
  }

  std::span<Parameter const> parameters;
  SourceCall<Totals const*> totals;
  SourceCall<void, Stream> end_update;
  SourceCall<void, Stream> clear_gradients;
  SourceCall<Index> gradient_version{nullptr, [](void const* /*at*/) { return Index{0}; }};
  SourceCall<bool> has_pending_gradients{nullptr, [](void const* /*at*/) { return false; }};
};

}  // namespace shardlib::detail
