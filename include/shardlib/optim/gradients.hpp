#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/optim/clip_policy.hpp>
#include <shardlib/optim/parameter_runs.hpp>
#include <shardlib/tensor/shard.hpp>

#include <optional>
#include <span>
#include <vector>

namespace shardlib {
namespace detail {

/// Replaces each element of a summed gradient by what a formula makes of the mean one.
template <class Formula>
struct TransformGradient {
  Formula formula;
  FloatArray gradient;
  FloatArray master;
  std::uint8_t const* is_used;
  StepReport const* report;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return are_aligned(gradient.data, master.data);
  }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    if (report->skipped || (is_used != nullptr && *is_used == 0)) return;
    auto const sum_per_mean = static_cast<float>(report->total_weight * report->loss_scale);
    Pack const mean = Pack::load(gradient, i) / sum_per_mean;
    (formula(mean, Pack::load(master, i)) * sum_per_mean).store(gradient, i);
  }
};

/// A factor that the host has chosen, as a policy for all gradients or a formula for one tensor's.
struct FixedFactor {
  double value;

  [[nodiscard]] SHARDLIB_HOST_DEVICE double factor(double /*norm*/) const { return value; }

  template <class Pack>
  SHARDLIB_INLINE Pack operator()(Pack const& gradient, Pack const& /*weight*/) const {
    return gradient * static_cast<float>(value);
  }
};

}  // namespace detail

/// The gradients of a step that has been measured, as a `GradientClipper` sees them. Every value is
/// that of the mean gradient, with no loss scale in it. All calls are collective, and change
/// nothing in a step that is skipped.
template <class Place = Cpu>
class Gradients {
 public:
  /// @{
  /// The ranks of the step, and the stream that it is queued on.
  [[nodiscard]] Group<Place> const& group() const { return *group_; }
  [[nodiscard]] StreamRef<Place> stream() const { return stream_; }
  /// @}

  /// The norm that was measured over all tensors before any change, or none if the step is skipped.
  /// The host waits.
  [[nodiscard]] std::optional<double> norm() const;

  /// Multiplies all gradients by a policy's factor, which is found on the device. That happens
  /// last, in the update's own pass, and the report's `clip_factor` shows it.
  /// @throws UsageError after any other change, since the measured norm no longer holds.
  template <ClipPolicy Policy>
  void clip(Policy const& policy) {
    detail::validate_clip(policy);
    begin_clip(policy.norm(), detail::max_norm_of(policy));
    shardlib::for_each(stream_, 1, detail::DecideClip<Policy>{policy, report_});
  }

  /// The same, by a factor that is the same on every rank.
  void scale(double factor);

  // The rest works on dense gradients, and throws `UsageError` in a step that has tables.

  /// The tensors that the step trains, in the same order on every rank.
  [[nodiscard]] std::vector<TensorInfo const*> tensors() const;

  /// The norm of each of `tensors()`, over all ranks. The host waits. It is empty if the step is
  /// skipped.
  [[nodiscard]] std::vector<double> norms(Norm kind = Norm::l2) const;

  /// Multiplies the gradient of one of `tensors()`, in place.
  void scale(TensorInfo const& tensor, double factor);

  /// Replaces each element by `formula(gradient, weight)`, in place, in the tensors that `select`
  /// picks or in all. The formula holds plain values, and takes and returns `Pack`s as a rule
  /// does.
  /// @throws NumericError if the formula gives a number that is not finite. The host waits to know.
  template <class Formula>
  void transform(Formula const& formula, Selector const& select = {}) {
    static_assert(
        std::is_trivially_copyable_v<Formula> &&
            std::is_invocable_v<Formula const&, detail::ScalarPack, detail::ScalarPack>,
        "shardlib: a formula must be trivially copyable and have `template <class Pack> Pack "
        "operator()(Pack const& gradient, Pack const& weight) const`");
    // Ranks compare what the formula makes of gradients and weights of many sizes.
    std::uint64_t hash = 0;
    for (float const size : {1e-6F, -1e-3F, 0.1F, -1.0F, 10.0F, -1e3F, 1e6F}) {
      for (float const weight : {0.01F, -1.0F}) {
        detail::ScalarPack const result =
            formula(detail::ScalarPack{size}, detail::ScalarPack{weight});
        hash = detail::mix(hash, detail::bit_cast<std::uint32_t>(result.sum()));
      }
    }
    for (std::span<Parameter const> const shards : by_tensor()) {
      TensorInfo const& tensor = *shards.front().master.tensor;
      if (select && !select(tensor)) continue;
      hash = detail::mix(hash, detail::hash_text(tensor.name));
      transform_shards(formula, shards);
    }
    note_change(hash);
    require_finite();
  }

  /// For kernels of your own: this rank's shards, whose gradients are multiplied by the report's
  /// `total_weight` and `loss_scale`, and that report, in the placement's memory.
  /// @{
  [[nodiscard]] std::vector<Parameter> parameters() const { return list_(); }
  [[nodiscard]] StepReport const* report() const { return report_; }
  /// @}

 private:
  friend struct detail::Access;

  struct Listed {
    std::vector<Parameter> parameters;
    std::vector<std::span<Parameter const>> by_tensor{};
  };

  Gradients(Group<Place> const& group, StreamRef<Place> stream, Norm norm, StepReport* report,
            Callback<std::vector<Parameter>()> list)
      : group_{&group}, stream_{stream}, norm_{norm}, report_{report}, list_{list} {}

  template <class Formula>
  void transform_shards(Formula const& formula, std::span<Parameter const> shards) {
    for (detail::ParameterRun const& run : detail::runs_of(shards)) {
      shardlib::for_each_pack(
          stream_, run.count,
          detail::TransformGradient<Formula>{formula, run.gradient, run.weights.master,
                                             shards[run.parameter].is_used, report_});
    }
  }

  /// The parameters of each tensor. They are listed once, since a fused tensor may have thousands.
  [[nodiscard]] std::span<std::span<Parameter const> const> by_tensor() const;
  [[nodiscard]] StepReport read() const;
  /// The step has been found finite before the clipper ran, so nothing later would skip it.
  void require_finite() const;
  /// Checks that a policy can use the norm that was measured, and that ranks have the same limit.
  void begin_clip(Norm norm, double max_norm);
  /// Notes a change, and has a later call find out if ranks gave different hashes of it.
  void note_change(std::uint64_t hash);
  /// Checks a factor, and returns a hash of it.
  static std::uint64_t hash_of(double factor);

  Group<Place> const* group_;
  StreamRef<Place> stream_;
  Norm norm_;
  StepReport* report_;
  Callback<std::vector<Parameter>()> list_;
  /// Null until `by_tensor` is called. Copies of this share it.
  mutable std::shared_ptr<Listed const> listed_;
  bool has_changed_ = false;
};

/// What `step`, `Clipper` and `Trainer` clip by: a `ClipPolicy`, or anything that can be called
/// with the step's `Gradients`. That runs on the host, on every rank, and may keep what state it
/// likes.
///
/// Optional: `norm()`, the kind to measure, which is otherwise L2; and `state()`, which a trainer
/// saves.
template <class C, class Place = Cpu>
concept GradientClipper = ClipPolicy<std::remove_cvref_t<C>> ||
                          requires(C& clipper, Gradients<Place>& gradients) { clipper(gradients); };

namespace detail {

template <class C, class Place>
constexpr bool check_clipper() {
  static_assert(
      GradientClipper<C, Place>,
      "shardlib: a clipper needs `void operator()(Gradients<Place>&)`, or else must be trivially "
      "copyable and have `Norm norm() const` and `double factor(double norm) const`; see Clip "
      "for a model");
  return true;
}

/// A borrowed `GradientClipper` without its type.
template <class Place>
struct ClipperRef {
  template <class C>
  explicit ClipperRef(C& clipper)
      : address{const_cast<void*>(reinterpret_cast<void const*>(&clipper))} {
    static_assert(check_clipper<C, Place>());
    if constexpr (requires { Norm{clipper.norm()}; }) norm = clipper.norm();
    if constexpr (requires { bool{clipper.error_if_nonfinite}; })
      error_if_nonfinite = clipper.error_if_nonfinite;
    label = label_of(norm, max_norm_of(clipper));
    validate_clip(clipper);
    if constexpr (ClipPolicy<std::remove_const_t<C>>) {
      may_write = may_clip(clipper);
      run = [](void* at, Gradients<Place>& gradients) { gradients.clip(*static_cast<C*>(at)); };
    } else if constexpr (GradientClipper<C, Place>) {
      run = [](void* at, Gradients<Place>& gradients) { (*reinterpret_cast<C*>(at))(gradients); };
    }
  }

  /// Every rank and stage has the same norm by now, so all throw or none does.
  [[nodiscard]] PendingReport<Place> checked(PendingReport<Place> const& pending) const {
    double const measured = error_if_nonfinite ? pending.read().grad_norm : 0;
    if (is_finite(measured)) return pending;
    throw NumericError("the ", norm, " norm of the gradient is ", measured,
                       ", so nothing was clipped or updated. Lower the learning rate, or turn "
                       "error_if_nonfinite off to skip such steps.");
  }

  void* address;
  void (*run)(void*, Gradients<Place>&) = nullptr;
  Norm norm = Norm::l2;
  /// Differs between clips, so that ranks can compare them.
  Call::Label label{};
  bool may_write = true;
  bool error_if_nonfinite = false;
};

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/gradients.ipp>
#endif
