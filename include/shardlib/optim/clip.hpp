#pragma once

#include <shardlib/kernels/scale.hpp>
#include <shardlib/optim/clip_policy.hpp>
#include <shardlib/optim/judge.hpp>
#include <shardlib/tensor/source_ref.hpp>

#include <memory>
#include <set>
#include <tuple>
#include <vector>

namespace shardlib {

/// Clips gradients in place, for an engine that has its own optimizer. With one of shardlib's, give
/// the clip to `step` instead, which spares this pass over memory.
///
/// It leaves the gradients multiplied by the report's `total_weight` and `loss_scale`, as it found
/// them. See `use` for a loss scaler or a pipeline.
template <class Place, class Policy>
class Clipper : public detail::Judge<Place> {
 public:
  /// `source` is any `ParameterSource`, and must outlive the clipper. It is not collective, but the
  /// host waits for the group's stream.
  Clipper(detail::ParameterRef<Place> const& source, Policy const& clip)
      : Clipper{Parts{source}, clip} {}

  /// Several parts under one norm: `std::tie(first, second)`. A gradient that they share counts
  /// once.
  template <class... Sources>
  Clipper(std::tuple<Sources&...> const& parts, Policy const& clip)
      : Clipper{std::apply([](auto&... each) { return Parts{each...}; }, parts), clip} {}

  /// Collective, and queued on `stream`. The report has the norm before clipping. If that is not
  /// finite, the gradients keep their values and the report says `skipped`. The host waits only
  /// under `error_if_nonfinite`, and once if the norm is not L2.
  PendingReport<Place> operator()(StreamRef<Place> stream = {}) {
    this->begin_access(stream);
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      parts_[i].begin_access(stream);
      auto const* const blocks =
          work_.meters[i].measure(clip_.norm(), detail::label_of(clip_).data(), stream);
      this->add({blocks, parts_[i].totals()}, clip_.norm(), i == 0, stream);
    }
    this->hear_other_stages(clip_.norm(), stream);
    this->conclude(clip_.norm(), parts_.front().totals(), this->report(), stream);
    shardlib::for_each(stream, 1, detail::DecideClip<Policy>{clip_, this->report(), factor_});
    detail::Loops<Place>::for_each_pack(stream, work_.tasks.list());
    this->close(stream);
    this->end_write(stream);
    return detail::checked_for(clip_, this->pending(stream));
  }

 private:
  using Parts = std::vector<detail::ParameterRef<Place>>;

  struct Work {
    /// One for each part.
    std::vector<detail::GradientMeter<Place>> meters;
    detail::TaskTable<detail::Scale, Place> tasks;
  };

  Clipper(Parts const& parts, Policy const& clip)
      : detail::Judge<Place>{parts.front().group},
        parts_{parts},
        clip_{clip},
        work_{this->keep_object(std::make_shared<Work>())},
        factor_{this->keep(detail::local_buffer<float>(this->group(), 1))} {
    detail::validate_clip(clip);
    std::set<void const*> seen;
    for (detail::ParameterRef<Place> const& part : parts) {
      std::vector<Parameter> own;
      for (Parameter const& parameter : part.parameters) {
        if (parameter.master.part.empty() || !seen.insert(parameter.gradient).second) continue;
        own.push_back(parameter);
        work_.tasks.add({{parameter.gradient, parameter.gradient_dtype}, factor_},
                        parameter.master.part.size());
      }
      work_.meters.emplace_back(part.group, std::move(own));
      part.group.synchronize(part.group.stream());
    }
    work_.tasks.upload(this->group().stream(), this->group().allocator());
    this->group().synchronize(this->group().stream());
  }

  Parts parts_;
  Policy clip_;
  Work& work_;
  float* factor_;
};

/// The placement is the source's.
template <ParameterSource Source, class Policy>
Clipper(Source&, Policy) -> Clipper<typename Source::Place, Policy>;

/// The placement is the first part's.
template <class First, class... Rest, class Policy>
Clipper(std::tuple<First&, Rest&...>, Policy) -> Clipper<typename First::Place, Policy>;

}  // namespace shardlib
