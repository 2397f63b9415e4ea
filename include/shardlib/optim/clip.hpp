#pragma once

#include <shardlib/kernels/scale.hpp>
#include <shardlib/optim/gradient_meter.hpp>
#include <shardlib/optim/gradients.hpp>
#include <shardlib/optim/norm_reducer.hpp>
#include <shardlib/tensor/source_ref.hpp>

#include <tuple>
#include <vector>

namespace shardlib {
namespace detail {

/// Gives `Scale` the factor that a report has.
struct NarrowFactor {
  StepReport const* report;
  float* factor;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    *factor = static_cast<float>(report->clip_factor);
  }
};

/// All of `Clipper` that does not depend on the policy.
template <class Place>
class GradientScaler : public NormReducer<Place> {
 protected:
  GradientScaler(std::vector<ParameterRef<Place>> const& parts);

  /// Collective.
  PendingReport<Place> clip(ClipperRef<Place> const& clipper, StreamRef<Place> stream);

 private:
  struct Work {
    /// One of each for each part.
    std::vector<GradientMeter<Place>> meters;
    std::vector<StreamedTasks<Scale, Place>> tasks;
  };

  std::vector<ParameterRef<Place>> parts_;
  Work& work_;
  float* factor_;
  bool is_checked_ = false;
};

}  // namespace detail

/// How a `Clipper` holds what it is given. It copies a `ClipPolicy`, keeps any other temporary, and
/// borrows a named clipper, whose state must be the one that its owner saves.
template <class C>
using HeldClipper =
    std::conditional_t<ClipPolicy<std::remove_cvref_t<C>>, std::remove_cvref_t<C>, C>;

/// Clips gradients in place, for an engine that has its own optimizer. With one of shardlib's, give
/// the clip to `step` instead, which spares this pass over memory.
///
/// It leaves the gradients multiplied by the report's `total_weight` and `loss_scale`, as it found
/// them. See `use` for a loss scaler or a pipeline.
template <class Place, class Policy>
class Clipper : public detail::GradientScaler<Place> {
 public:
  /// `source` is any `ParameterSource`, and must outlive the clipper. It is not collective, but the
  /// host waits for the group's stream.
  Clipper(ParameterRef<Place> const& source, std::type_identity_t<Policy> clip)
      : Clipper{Parts{source}, std::forward<Policy>(clip)} {}

  /// Several parts under one norm: `std::tie(first, second)`. A gradient that they share counts
  /// once.
  template <class... Sources>
  Clipper(std::tuple<Sources&...> const& parts, std::type_identity_t<Policy> clip)
      : Clipper{std::apply([](auto&... each) { return Parts{each...}; }, parts),
                std::forward<Policy>(clip)} {}

  /// The same, for parts whose number is known only at run time.
  Clipper(std::vector<ParameterRef<Place>> const& parts, std::type_identity_t<Policy> clip)
      : Clipper::GradientScaler{parts}, clip_{std::forward<Policy>(clip)} {
    static_assert(detail::check_clipper<std::remove_reference_t<Policy>, Place>());
    detail::validate_clip(clip_);
  }

  /// The `GradientClipper`, whose `state()` a checkpoint needs if it has one.
  [[nodiscard]] Policy& policy() { return clip_; }

  /// Collective, and queued on `stream`. The report has the norm before clipping. If that is not
  /// finite, the gradients keep their values and the report says `skipped`. The host waits only
  /// under `error_if_nonfinite`, and in the first call.
  PendingReport<Place> operator()(StreamRef<Place> stream = {}) {
    return this->clip(detail::ClipperRef<Place>{clip_}, stream);
  }

 private:
  using Parts = std::vector<ParameterRef<Place>>;

  Policy clip_;
};

/// The placement is the source's.
template <ParameterSource Source, class Policy>
Clipper(Source&, Policy&&) -> Clipper<typename Source::Place, HeldClipper<Policy>>;

/// The placement is the parts'.
template <class Place, class Policy>
Clipper(std::vector<ParameterRef<Place>>, Policy&&) -> Clipper<Place, HeldClipper<Policy>>;

/// The placement is the first part's.
template <class First, class... Rest, class Policy>
Clipper(std::tuple<First&, Rest&...>, Policy&&)
    -> Clipper<typename First::Place, HeldClipper<Policy>>;

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/clip.ipp>
#endif
