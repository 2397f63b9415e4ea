#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/core/scope.hpp>
#include <shardlib/tensor/shard.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <span>
#include <string>

/// @file
/// Borrowed sources without their types. What works on them is compiled once, and sources of
/// several types can share a list whose length is known only at run time.

namespace shardlib {
namespace detail {

/// The members of one type of source. The optional ones have their defaults here, and nowhere else.
struct SourceCalls {
  Memory memory;
  std::span<Shard const> (*shards)(void*);
  void (*begin_access)(void*, NativeStream);
  void (*end_write)(void*, NativeStream);
  std::shared_ptr<SourceStatus> (*status)(void*);
  ViewChoice (*view)(void*) = [](void* /*source*/) { return ViewChoice{}; };
  bool (*has_pending_gradients)(void*) = [](void* /*source*/) { return false; };
  Index (*gradient_version)(void*) = [](void* /*source*/) { return Index{0}; };
  std::span<Shard const> (*flat_shards)(void*) = nullptr;
  std::string (*flat_layout)(void*) = nullptr;
  Totals const* (*totals)(void*) = nullptr;
  void (*begin_update)(void*, NativeStream) = begin_access;
  void (*end_update)(void*, NativeStream) = nullptr;
  void (*clear_gradients)(void*, NativeStream) = nullptr;
};

template <class Source>
Source& source_at(void* address) {
  return *static_cast<Source*>(address);
}

template <class Source>
constexpr SourceCalls calls_of() {
  using Place = typename Source::Place;
  SourceCalls calls{
      Place::memory,
      [](void* at) -> std::span<Shard const> { return source_at<Source>(at).shards(); },
      [](void* at, NativeStream on) { source_at<Source>(at).begin_access(stream_from<Place>(on)); },
      [](void* at, NativeStream on) { source_at<Source>(at).end_write(stream_from<Place>(on)); },
      [](void* at) { return status_for(source_at<Source>(at)); }};
  if constexpr (requires(Source& source) { ViewChoice{source.view()}; })
    calls.view = [](void* at) -> ViewChoice { return source_at<Source>(at).view(); };
  if constexpr (requires(Source& source) { source.has_pending_gradients(); })
    calls.has_pending_gradients = [](void* at) -> bool {
      return source_at<Source>(at).has_pending_gradients();
    };
  if constexpr (requires(Source& source) { source.gradient_version(); })
    calls.gradient_version = [](void* at) -> Index {
      return source_at<Source>(at).gradient_version();
    };
  if constexpr (requires(Source& source) { source.flat_shards(); }) {
    calls.flat_shards = [](void* at) -> std::span<Shard const> {
      return source_at<Source>(at).flat_shards();
    };
    calls.flat_layout = [](void* at) -> std::string { return source_at<Source>(at).flat_layout(); };
  }
  if constexpr (requires(Source& source, StreamRef<Place> stream) { source.begin_update(stream); })
    calls.begin_update = [](void* at, NativeStream on) {
      source_at<Source>(at).begin_update(stream_from<Place>(on));
    };
  if constexpr (GradientSource<Source>) {
    calls.totals = [](void* at) -> Totals const* { return source_at<Source>(at).totals(); };
    calls.end_update = [](void* at, NativeStream on) {
      source_at<Source>(at).end_update(stream_from<Place>(on));
    };
    calls.clear_gradients = [](void* at, NativeStream on) {
      source_at<Source>(at).clear_gradients(stream_from<Place>(on));
    };
  }
  return calls;
}

template <class Source>
inline constexpr SourceCalls source_calls = calls_of<Source>();

}  // namespace detail

/// Any `ShardSource`, which must outlive it. Each member calls the source's own.
class SourceRef {
 public:
  /// It reads nothing of the source yet.
  template <ShardSource Source>
  SourceRef(Source& source)
      : address_{const_cast<std::remove_const_t<Source>*>(&source)},
        calls_{&detail::source_calls<Source>} {}

  /// Tells whether two refer to one source.
  [[nodiscard]] void const* address() const { return address_; }
  /// That of the source's placement.
  [[nodiscard]] Memory memory() const { return calls_->memory; }

  /// @{
  /// As `ShardSource` says. The stream is the `native()` of one of the source's placement.
  [[nodiscard]] std::span<Shard const> shards() const { return calls_->shards(address_); }
  void begin_access(NativeStream stream) const { calls_->begin_access(address_, stream); }
  void end_write(NativeStream stream) const { calls_->end_write(address_, stream); }
  [[nodiscard]] ViewChoice view() const { return calls_->view(address_); }
  [[nodiscard]] bool has_pending_gradients() const {
    return calls_->has_pending_gradients(address_);
  }
  [[nodiscard]] bool has_flat_form() const { return calls_->flat_shards != nullptr; }
  /// @pre has_flat_form()
  [[nodiscard]] std::span<Shard const> flat_shards() const { return calls_->flat_shards(address_); }
  /// @pre has_flat_form()
  [[nodiscard]] std::string flat_layout() const { return calls_->flat_layout(address_); }
  /// @}

  /// The source's own, or else one that its group keeps for as long as anything holds it.
  [[nodiscard]] std::shared_ptr<SourceStatus> status() const { return calls_->status(address_); }

 protected:
  void* address_;
  detail::SourceCalls const* calls_;
};

/// A `ShardSource` that has a `group()`, as an average of its weights needs.
template <class Place>
class GroupSourceRef : public SourceRef {
 public:
  /// The source must outlive it.
  template <ShardSource Source>
  GroupSourceRef(Source& source)
      : SourceRef{source}, group_{source.group()}, status_{SourceRef::status()} {}

  /// The source's group.
  [[nodiscard]] Group<Place> const& group() const { return group_; }
  /// The source's status, which this holds on to.
  [[nodiscard]] std::shared_ptr<SourceStatus> const& status() const { return status_; }

  /// `begin_access` for a caller that is sure to end each of its writes. The source then need not
  /// sample its weights, which it does to find a write that is never ended.
  void begin_trusted_access(StreamRef<Place> stream) const {
    Scope const trusted = trust();
    begin_access(stream.native());
  }

  /// The same for a step, which calls the source's `begin_update` if it has one.
  void begin_update(StreamRef<Place> stream) const {
    Scope const trusted = trust();
    calls_->begin_update(address_, stream.native());
  }

  /// `end_write` for a write that has used no gradient up.
  void end_trusted_write(StreamRef<Place> stream) const {
    SourceStatus::Spender const spender = status_->spender;
    end_write(stream.native());
    status_->spender = spender;
  }

 private:
  [[nodiscard]] Scope trust() const {
    return Scope{[this, access = std::exchange(status_->access, SourceStatus::Access::open)] {
      status_->access = access;
    }};
  }

  Group<Place> group_;
  std::shared_ptr<SourceStatus> status_;
};

/// Any `ParameterSource`, or a `RowSource`, which has no dense parameters.
template <class Place>
class ParameterRef : public GroupSourceRef<Place> {
 public:
  /// The source must outlive it.
  template <GradientSource Source>
  ParameterRef(Source& source) : GroupSourceRef<Place>{source}, is_dense_{ParameterSource<Source>} {
    if constexpr (ParameterSource<Source>) parameters_ = source.parameters();
  }

  /// @{
  /// As `ParameterSource` says.
  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }
  [[nodiscard]] Totals const* totals() const { return this->calls_->totals(this->address_); }
  [[nodiscard]] Index gradient_version() const {
    return this->calls_->gradient_version(this->address_);
  }
  void end_update(StreamRef<Place> stream) const {
    this->calls_->end_update(this->address_, stream.native());
  }
  void clear_gradients(StreamRef<Place> stream) const {
    this->calls_->clear_gradients(this->address_, stream.native());
  }
  /// @}

  /// Throws unless it is a `ParameterSource`, as `user` needs.
  void require_dense(std::string_view user) const {
    if (is_dense_) return;
    throw UsageError(
        user, " needs dense gradients, which tables do not have. Give it their `DenseTables`.");
  }

 private:
  bool is_dense_;
  std::span<Parameter const> parameters_;
};

namespace detail {

template <class Source>
constexpr auto placement_of_parameters() {
  static_assert(ParameterSource<Source>,
                "shardlib: a parameter source needs `Place`, `group()`, `shards()`, "
                "`parameters()`, `totals()`, "
                "`begin_access`, `end_write`, `end_update` and `clear_gradients`; see "
                "ParameterList for a model");
  return std::type_identity<typename Source::Place>{};
}

}  // namespace detail

/// The placement of a `ParameterSource`, by which optimizers are deduced. It says what any other
/// type lacks.
template <class Source>
  requires(!std::is_base_of_v<SourceRef, Source>)
using PlaceOfSource = typename decltype(detail::placement_of_parameters<Source>())::type;

}  // namespace shardlib
