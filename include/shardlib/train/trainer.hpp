#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/parallel/pipeline.hpp>
#include <shardlib/train/optimizer_choice.hpp>
#include <shardlib/train/training.hpp>

#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

namespace shardlib {
namespace detail {

template <class Place>
class PlacedStageLoop;

}  // namespace detail

/// A training loop around the user's forward and backward passes, on the stream of the model's
/// group. Most of its members are `Training`'s. What it is given must outlive it.
template <class Place = Cpu>
class Trainer final : public Training {
 public:
  /// Collective. It makes an AdamW from the options' `lr` and `weight_decay`.
  Trainer(ShardedModelBase<Place>& model, Sampler& sampler, Passes passes,
          TrainerOptions const& options = {});

  /// Collective. With ready optimizers, or with a rule to make one of: see `OptimizerChoice`.
  Trainer(ShardedModelBase<Place>& model,
          std::type_identity_t<OptimizerChoice<Place>> const& optimizers, Sampler& sampler,
          Passes passes, TrainerOptions const& options = {});

  /// Collective. The same two, for a model in parts that share one norm and one skip. The parts are
  /// on the same ranks, have tensors of different names, and are listed as forward visits them.
  /// @{
  Trainer(std::vector<ShardedModelBase<Place>*> parts, Sampler& sampler, Passes passes,
          TrainerOptions const& options = {});
  Trainer(std::vector<ShardedModelBase<Place>*> parts,
          std::type_identity_t<OptimizerChoice<Place>> const& optimizers, Sampler& sampler,
          Passes passes, TrainerOptions const& options = {});
  /// @}

  ~Trainer() override;

  /// Clips by any `GradientClipper`, in place of the options' `clip`. Call it once, before any
  /// load. The trainer borrows an lvalue and keeps anything else, and saves the clipper's
  /// `state()`.
  template <class C>
  void clip_with(C&& clipper) {
    using Plain = std::remove_reference_t<C>;
    static_assert(
        !requires { clipper.target_type(); } &&
            std::is_same_v<std::unwrap_ref_decay_t<C>, std::decay_t<C>>,
        "shardlib: std::function and std::ref would hide a clipper's `state()` from the trainer; "
        "pass "
        "the clipper itself, which is borrowed if it has a name");
    static_assert(detail::check_clipper<Plain, Place>());
    constexpr bool has_state = requires { State{clipper.state()}; };
    static_assert(
        has_state || !GradientClipper<Plain, Place> || GradientClipper<Plain const, Place>,
        "shardlib: a clipper that changes itself needs `State state()`, so that a resumed run "
        "clips alike; if it does not change, make its call operator const");
    require_no_clip();
    auto const held = std::make_shared<std::tuple<C>>(std::forward<C>(clipper));
    if constexpr (has_state) keep(prefixed("clipper.", std::get<0>(*held).state()));
    clipper_ = [held] { return detail::ClipperRef<Place>{std::get<0>(*held)}; };
  }

  /// The first optimizer. If the trainer made it, it lasts as long as the trainer.
  [[nodiscard]] Optimizer<Place>& optimizer() const { return *optimizers_.front(); }
  /// The average of a part's weights, or null unless the options ask for one. The trainer owns it.
  [[nodiscard]] Ema<Place>* ema(std::size_t part = 0) const {
    return emas_.empty() ? nullptr : emas_.at(part).get();
  }

  /// What runs a model of several stages, or else null. Borrow it for forwards of your own.
  [[nodiscard]] Pipeline<Place>* pipeline() const;

  void with_averaged_weights(Callback<void()> work) override;

 private:
  using Parts = std::vector<ShardedModelBase<Place>*>;

  /// Returns their group and their data group.
  static std::pair<AnyGroup, AnyGroup> check(Parts const& parts, TrainerOptions const& options);
  void make_optimizers(OptimizerChoice<Place> const& choice);
  /// Collective.
  void make_pipeline();
  [[nodiscard]] PipelineSchedule make_schedule() const;
  void require_batches_counted_once() const;
  void require_no_clip() const;
  [[nodiscard]] LossScaler<Place>* scaler() const;
  void with_averages_from(std::size_t part, Callback<void()> work);

  State tensors(State const& kept) override;
  [[nodiscard]] ViewKind own_view() const override { return parts_.front()->view().kind; }
  [[nodiscard]] detail::StageLoop* stage_loop() const override;
  [[nodiscard]] bool has_experts() const override;
  void idle(int stage, Pass pass) override;
  void begin_backward(int stage, MicroBatch const& batch) override;
  [[nodiscard]] Index backward_passes() const override;
  void discard() override;
  Scope no_sync() override;
  float const* loss_scale() override;
  float read(float const* loss) override;
  [[nodiscard]] bool gives_sums() const override { return parts_.front()->gives_sums(); }
  [[nodiscard]] bool has_own_schedule() const override;
  void schedule(Callback<double(double)> rate) override;
  StepReport begin_run() override;
  [[nodiscard]] std::optional<HostChannel> other_stages() const override;
  void update(detail::Votes own) override;
  [[nodiscard]] detail::StepOutcome const& outcome() const override {
    return late_report_.outcome();
  }
  [[nodiscard]] detail::StepVerdict verdict() const override { return late_report_.verdict(); }
  [[nodiscard]] bool can_run_on() const override;
  /// No step clears a part that no optimizer trains, as when only tables learn.
  void clear_untrained_parts();

  Parts parts_;
  StreamRef<Place> stream_;
  std::vector<Optimizer<Place>*> optimizers_;
  std::unique_ptr<LossScaler<Place>> own_scaler_;
  typename OptimizerChoice<Place>::Made own_optimizers_;
  std::vector<std::unique_ptr<Ema<Place>>> emas_;
  std::unique_ptr<detail::PlacedStageLoop<Place>> stage_loop_;
  /// Set by `clip_with`.
  std::function<detail::ClipperRef<Place>()> clipper_;
  mutable detail::LateReport<Place> late_report_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/trainer.ipp>
#endif
