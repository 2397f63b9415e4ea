#pragma once

#include <shardlib/kernels/norm.hpp>
#include <shardlib/optim/report.hpp>

#include <concepts>
#include <cstdio>
#include <type_traits>

namespace shardlib {

/// Says which norm to measure, and what to multiply the gradients by. `factor` sees only finite
/// norms. It runs on the device, so for a GPU it is `SHARDLIB_HOST_DEVICE`.
///
/// Optional: `validate()`, and a `bool error_if_nonfinite`. With that set, the host waits for the
/// norm, and every rank throws `NumericError` after a step that was skipped because of it.
template <class C>
concept ClipPolicy = std::is_trivially_copyable_v<C> && requires(C const& clip, double norm) {
  { clip.norm() } -> std::same_as<Norm>;
  { clip.factor(norm) } -> std::convertible_to<double>;
};

// clang-format off
/// The sum of magnitudes, as the `Kind` of a `Clip` or a `LogNorm`.
struct L1  { static constexpr Norm kind = Norm::l1; /**< What it measures. */ };
/// The root of the sum of squares, as such a `Kind`.
struct L2  { static constexpr Norm kind = Norm::l2; /**< What it measures. */ };
/// The largest magnitude, as such a `Kind`.
struct Max { static constexpr Norm kind = Norm::max; /**< What it measures. */ };
// clang-format on

/// A policy that is chosen at run time. With a `max_norm` of zero it only measures.
struct ClipOptions {
  /// The limit on the norm of the mean gradient, unscaled.
  double max_norm = 0;
  /// Taken over all tensors and ranks together.
  Norm kind = Norm::l2;
  /// The host waits for the norm, and every rank throws `NumericError` if it is not finite.
  bool error_if_nonfinite = false;

  /// What a step measures.
  [[nodiscard]] Norm norm() const { return kind; }

  /// min(1, max_norm / (measured + 1e-6)), or 1 if `max_norm` is zero.
  [[nodiscard]] SHARDLIB_HOST_DEVICE double factor(double measured) const {
    double const allowed = max_norm / (measured + 1e-6);
    return max_norm > 0 && allowed < 1 ? allowed : 1;
  }

  /// Throws `UsageError` if `max_norm` is negative or not finite.
  void validate() const {
    if (is_finite(max_norm) && max_norm >= 0) return;
    throw UsageError("max_norm is ", max_norm, ". Use a finite number above 0, or 0 not to clip.");
  }
};

/// Multiplies every gradient by min(1, max_norm / (norm + 1e-6)), as PyTorch does.
template <class Kind = L2>
struct Clip {
  /// The limit on the norm of the mean gradient, unscaled.
  double max_norm;
  /// The host waits for the norm, and every rank throws `NumericError` if it is not finite.
  bool error_if_nonfinite = false;

  /// What a step measures.
  [[nodiscard]] static Norm norm() { return Kind::kind; }

  /// At most 1, so gradients never grow.
  [[nodiscard]] SHARDLIB_HOST_DEVICE double factor(double measured) const {
    return ClipOptions{max_norm}.factor(measured);
  }

  /// Throws `UsageError` unless `max_norm` is finite and above 0.
  void validate() const {
    if (is_finite(max_norm) && max_norm > 0) return;
    throw UsageError("max_norm is ", max_norm, ". Use a finite number above 0, or NoClip.");
  }
};

/// Measures the norm, and never writes a gradient.
template <class Kind = L2>
struct LogNorm {
  /// The host waits for the norm, and every rank throws `NumericError` if it is not finite.
  bool error_if_nonfinite = false;

  /// What a step measures.
  [[nodiscard]] static Norm norm() { return Kind::kind; }
  /// Always 1.
  [[nodiscard]] SHARDLIB_HOST_DEVICE static double factor(double /*measured*/) { return 1; }
};

/// A step still measures the L2 norm, and is skipped if that is not finite.
using NoClip = LogNorm<L2>;

namespace detail {

template <class C>
void validate_clip([[maybe_unused]] C const& clip) {
  if constexpr (requires { clip.validate(); }) clip.validate();
}

template <class C>
bool may_clip([[maybe_unused]] C const& clip) {
  if constexpr (std::is_same_v<C, ClipOptions>) {
    return clip.max_norm > 0;
  } else {
    return !std::is_same_v<C, LogNorm<L1>> && !std::is_same_v<C, LogNorm<L2>> &&
           !std::is_same_v<C, LogNorm<Max>>;
  }
}

template <class C>
double max_norm_of([[maybe_unused]] C const& clip) {
  if constexpr (requires { double{clip.max_norm}; }) {
    return clip.max_norm;
  } else {
    return 0;
  }
}

/// Text that differs between clips, made without allocating.
inline Call::Label label_of(Norm kind, double max_norm) {
  Call::Label text{};
  std::string_view const norm = to_string(kind);
  std::snprintf(text.data(), text.size(), max_norm > 0 ? "%.*s: a clip to %.17g" : "the %.*s norm",
                static_cast<int>(norm.size()), norm.data(), max_norm);
  return text;
}

template <class C>
struct DecideClip {
  C clip;
  StepReport* report;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (!report->skipped) report->clip_factor *= clip.factor(report->grad_norm);
  }
};

}  // namespace detail
}  // namespace shardlib
