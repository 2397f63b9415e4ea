#pragma once

#include <shardlib/kernels/convert.hpp>
#include <shardlib/optim/gradient_meter.hpp>

#include <type_traits>

namespace shardlib {

/// The Euclidean norm over all parameters.
struct L2 {};

/// Multiplies every gradient by min(1, max_norm / (norm + 1e-6)), as PyTorch does.
template <class Norm = L2>
struct Clip {
  static_assert(std::is_same_v<Norm, L2>, "shardlib: the norm of a Clip must be L2");
  double max_norm;
};

/// Measures the norm, and leaves the gradients as they are.
struct NoClip {};

namespace detail {

/// A `Clip` or a `NoClip`, checked.
class ClipRule {
 public:
  ClipRule(NoClip /*none*/) {}
  template <class Norm>
  ClipRule(Clip<Norm> clip) : max_norm_{clip.max_norm} {
    if (is_finite(clip.max_norm) && clip.max_norm > 0) return;
    throw UsageError("max_norm is ", clip.max_norm, ". Use a finite number above 0, or NoClip.");
  }

  /// Records the factor for a report whose norm has been measured.
  SHARDLIB_HOST_DEVICE void decide(StepReport& report) const {
    double const allowed = max_norm_ / (report.grad_norm + 1e-6);
    report.clip_factor = max_norm_ > 0 && !report.skipped && allowed < 1 ? allowed : 1;
  }

  /// Text that differs between clips, made without allocating.
  [[nodiscard]] Call::Label label() const {
    Call::Label text{};
    std::snprintf(text.data(), text.size(), max_norm_ > 0 ? "a clip to %.17g" : "no clip",
                  max_norm_);
    return text;
  }

 private:
  double max_norm_ = 0;
};

struct DecideClip {
  ClipRule rule;
  StepReport* report;
  float* factor;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    rule.decide(*report);
    *factor = static_cast<float>(report->clip_factor);
  }
};

}  // namespace detail

/// Clips a source's gradients in place, for an engine that has its own optimizer. With one of
/// shardlib's, give the `Clip` to `step` instead, which spares this pass over memory.
template <class Source>
class Clipper {
 public:
  using Place = typename Source::Place;

  /// The source must outlive the clipper.
  Clipper(Source& source, detail::ClipRule clip)
      : rule_{clip},
        meter_{source, source.parameters()},
        factor_{detail::local_buffer<float>(source.group(), 1)},
        last_use_{source.group().stream()} {
    for (Parameter const& parameter : source.parameters()) {
      detail::FloatArray const gradient{parameter.gradient, parameter.gradient_dtype};
      tasks_.add({gradient, gradient, factor_.data()}, parameter.master.part.size());
    }
    tasks_.upload(source.group().stream(), source.group().allocator());
    source.group().synchronize(source.group().stream());
  }

  /// Collective. If the norm is not finite, the gradients keep their values and the report says
  /// `skipped`.
  PendingReport<Place> operator()(StreamRef<Place> stream = {}) {
    shardlib::for_each(stream, 1, detail::Conclude<1>{{meter_.measure(stream)}});
    shardlib::for_each(stream, 1, detail::DecideClip{rule_, meter_.report(), factor_.data()});
    detail::Loops<Place>::for_each_pack(stream, tasks_.list());
    last_use_.record(stream);
    return meter_.pending(stream);
  }

 private:
  detail::ClipRule rule_;
  detail::GradientMeter<Source> meter_;
  Buffer<float, Place> factor_;
  detail::TaskTable<detail::Convert, Place> tasks_;
  detail::LastUse<Place> last_use_;
};

}  // namespace shardlib
