#pragma once

#include <shardlib/kernels/scale.hpp>
#include <shardlib/optim/clip_policy.hpp>
#include <shardlib/optim/gradient_meter.hpp>
#include <shardlib/optim/norm_reducer.hpp>
#include <shardlib/tensor/source_ref.hpp>

#include <tuple>
#include <vector>

namespace shardlib {
namespace detail {

/// All of `Clipper` that does not depend on the policy.
template <class Place>
class GradientScaler : public NormReducer<Place> {
 protected:
  GradientScaler(std::vector<ParameterRef<Place>> const& parts, bool may_clip);

  /// Collective. `decide` queues the writing of the clip factor, to the report and as a float.
  PendingReport<Place> run(Norm norm, std::string_view label,
                           Callback<void(StepReport*, float*)> decide, StreamRef<Place> stream);

 private:
  struct Work {
    /// One for each part.
    std::vector<GradientMeter<Place>> meters;
    TaskTable<Scale, Place> tasks;
  };

  std::vector<ParameterRef<Place>> parts_;
  Work& work_;
  float* factor_;
  bool may_clip_;
  bool is_checked_ = false;
};

}  // namespace detail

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
  Clipper(ParameterRef<Place> const& source, Policy const& clip) : Clipper{Parts{source}, clip} {}

  /// Several parts under one norm: `std::tie(first, second)`. A gradient that they share counts
  /// once.
  template <class... Sources>
  Clipper(std::tuple<Sources&...> const& parts, Policy const& clip)
      : Clipper{std::apply([](auto&... each) { return Parts{each...}; }, parts), clip} {}

  /// Collective, and queued on `stream`. The report has the norm before clipping. If that is not
  /// finite, the gradients keep their values and the report says `skipped`. The host waits only
  /// under `error_if_nonfinite`, and in the first call.
  PendingReport<Place> operator()(StreamRef<Place> stream = {}) {
    auto const decide = [&](StepReport* report, float* factor) {
      shardlib::for_each(stream, 1, detail::DecideClip<Policy>{clip_, report, factor});
    };
    return detail::checked_for(
        clip_, this->run(clip_.norm(), detail::label_of(clip_).data(), decide, stream));
  }

 private:
  using Parts = std::vector<ParameterRef<Place>>;

  Clipper(Parts const& parts, Policy const& clip)
      : Clipper::GradientScaler{parts, detail::may_clip(clip)}, clip_{clip} {
    detail::validate_clip(clip);
  }

  Policy clip_;
};

/// The placement is the source's.
template <ParameterSource Source, class Policy>
Clipper(Source&, Policy) -> Clipper<typename Source::Place, Policy>;

/// The placement is the first part's.
template <class First, class... Rest, class Policy>
Clipper(std::tuple<First&, Rest&...>, Policy) -> Clipper<typename First::Place, Policy>;

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/clip.ipp>
#endif
