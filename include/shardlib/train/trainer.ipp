#pragma once

#include <shardlib/train/stage_loop.hpp>
#include <shardlib/train/trainer.hpp>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace shardlib {

template <class Place>
Trainer<Place>::Trainer(ShardedModelBase<Place>& model, Sampler& sampler, Passes passes,
                        TrainerOptions const& options)
    : Trainer{Parts{&model}, sampler, std::move(passes), options} {}

template <class Place>
Trainer<Place>::Trainer(ShardedModelBase<Place>& model,
                        std::type_identity_t<OptimizerChoice<Place>> const& optimizers,
                        Sampler& sampler, Passes passes, TrainerOptions const& options)
    : Trainer{Parts{&model}, optimizers, sampler, std::move(passes), options} {}

template <class Place>
Trainer<Place>::Trainer(Parts parts, Sampler& sampler, Passes passes, TrainerOptions const& options)
    : Trainer{std::move(parts), std::vector<Optimizer<Place>*>{}, sampler, std::move(passes),
              options} {}

template <class Place>
Trainer<Place>::Trainer(Parts parts, std::type_identity_t<OptimizerChoice<Place>> const& optimizers,
                        Sampler& sampler, Passes passes, TrainerOptions const& options)
    : Training{check(parts, options), sampler, std::move(passes), options},
      parts_{std::move(parts)},
      stream_{parts_.front()->group().stream()},
      optimizers_{optimizers.ready()},
      late_report_{parts_.front()->group()} {
  group().host().agree(
      "the options of a trainer",
      detail::concat(options.ema ? "an EMA\n" : "no EMA\n", parts_.size(), " parts"));
  if (optimizers_.empty()) make_optimizers(optimizers);
  if (std::ranges::count(optimizers_, nullptr) > 0 || optimizers_.empty())
    throw UsageError("an optimizer of the trainer is null, or it has none. Give it one.");
  require_batches_counted_once();
  if (parts_.front()->stages() > 1) make_pipeline();
  bool has_fp16 = false;
  for (ShardedModelBase<Place>* const part : parts_) {
    if (options.ema) emas_.push_back(std::make_unique<Ema<Place>>(*part, *options.ema));
    has_fp16 |= part->param_dtype() == DType::float16;
  }
  if (!has_fp16 || scaler() != nullptr) return;
  own_scaler_ = std::make_unique<LossScaler<Place>>(parts_.front()->group(), options.loss_scaler);
  optimizer().use(*own_scaler_);
}

template <class Place>
Trainer<Place>::~Trainer() {}

template <class Place>
std::pair<AnyGroup, AnyGroup> Trainer<Place>::check(Parts const& parts,
                                                    TrainerOptions const& options) {
  if (parts.empty() || std::ranges::count(parts, nullptr) > 0)
    throw UsageError("a part of the trainer's model is null, or it has none. Give it one.");
  std::map<std::string_view, std::size_t> part_of;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    ShardedModelBase<Place>& part = *parts[i];
    if (!options.use_amp && part.param_dtype() != DType::float32) {
      throw UsageError("use_amp is off, but the model computes in ", part.param_dtype(),
                       ". Make it with FullPrecision, or turn use_amp on.");
    }
    if (!part.data_group().lineage().has_ranks_of(parts.front()->data_group().lineage()))
      throw UsageError(
          "the model's parts have different data ranks, but share their micro-batches. Make them "
          "on one mesh, with the same data_axes.");
    if (part.stages() != parts.front()->stages() ||
        (part.stages() > 1 &&
         !part.pipeline_group().lineage().has_ranks_of(parts.front()->pipeline_group().lineage())))
      throw UsageError(
          "the model's parts differ in their stages, but share one schedule. Place each on the "
          "same axis, with the same last stage.");
    if (part.gives_sums() != parts.front()->gives_sums())
      throw UsageError("the model's parts differ in gives_sums, but share one loss. Set it alike.");
    for (Shard const& shard : parts[i]->shards()) {
      std::size_t const first = part_of.emplace(shard.tensor->name, i).first->second;
      if (first == i) continue;
      throw UsageError("parts ", first, " and ", i, " of the model both have ",
                       detail::quote(shard.tensor->name),
                       ", so they could not be saved together. Give each part names of its own.");
    }
  }
  return {parts.front()->group(), parts.front()->data_group()};
}

template <class Place>
void Trainer<Place>::make_optimizers(OptimizerChoice<Place> const& choice) {
  DenseOptions const made_with{
      .lr = options().lr,
      .weight_decay = options().weight_decay,
      .groups = {{.select = fewer_dimensions_than(2), .weight_decay = 0.0}},
      .state_dtype = options().state_dtype};
  for (ShardedModelBase<Place>* const part : parts_) {
    for (auto& made : choice.make(*part, made_with))
      optimizers_.push_back(own_optimizers_.emplace_back(std::move(made)).get());
  }
}

template <class Place>
void Trainer<Place>::make_pipeline() {
  constexpr std::string_view what = "a pipeline's schedule";
  PipelineSchedule schedule = gpipe({});
  group().host().together(what, [&] { schedule = make_schedule(); });
  // Ranks of other lines meet this one inside its actions, so they must run them in one order too.
  group().host().agree(what, schedule.describe());
  stage_loop_ = std::make_unique<detail::PlacedStageLoop<Place>>(
      parts_.front()->pipeline_group(), std::move(schedule), passes_.by_stage.value_or(ByStage{}));
}

template <class Place>
PipelineSchedule Trainer<Place>::make_schedule() const {
  PipelineShape const shape{parts_.front()->pipeline_group().size(), parts_.front()->stages(),
                            options().rounds(sampler_->options().micro_batch, data_group().size())};
  if (!passes_.by_stage || (passes_.idle && !passes_.by_stage->idle)) {
    throw UsageError("the model has ", shape.stages,
                     " stages, but its passes are for the whole of it. Have them run "
                     "`batch.work.stage`, set their `by_stage`, and give any `idle` there.");
  }
  if (!options().pipeline_schedule)
    throw UsageError("pipeline_schedule is empty. Give one, or leave the default.");
  PipelineSchedule schedule = options().pipeline_schedule(shape);
  if (schedule.shape() != shape) {
    throw UsageError("pipeline_schedule was asked for ", shape.places, " places, ", shape.stages,
                     " stages and ", shape.micro_batches,
                     " micro-batches, but has given others. Use the shape that it gets.");
  }
  if (!schedule.has_rising_backwards() &&
      std::ranges::any_of(parts_, [](auto const* part) { return part->grains() > 0; })) {
    throw UsageError(
        "the model has grains, but a stage of the schedule runs its backwards out of order, so the "
        "bits would depend on the mesh. Run them in rising order of micro-batch.");
  }
  return schedule;
}

template <class Place>
Pipeline<Place>* Trainer<Place>::pipeline() const {
  return stage_loop_ ? &stage_loop_->pipeline() : nullptr;
}

template <class Place>
detail::StageLoop* Trainer<Place>::stage_loop() const {
  return stage_loop_.get();
}

template <class Place>
bool Trainer<Place>::has_experts() const {
  return std::ranges::any_of(parts_, &ShardedModelBase<Place>::has_experts);
}

template <class Place>
void Trainer<Place>::require_batches_counted_once() const {
  int const sharers = parts_.front()->status()->ranks_per_batch;
  // A step compares the weights of its sources, so one that is on the mesh vouches for the rest.
  auto const is_on_mesh = [&](Optimizer<Place> const* each) {
    return each->source().status()->ranks_per_batch == sharers;
  };
  if (!optimizer().source().status()->reports_passes ||
      std::ranges::any_of(optimizers_, is_on_mesh))
    return;
  throw UsageError("the model gives each micro-batch to ", sharers,
                   " of its ranks, but the sources of the trainer's optimizers do not, so they "
                   "would count it wrongly. Give the model an optimizer too, and `set_frozen` "
                   "what is not to train.");
}

template <class Place>
void Trainer<Place>::require_no_clip() const {
  if (clipper_ || options().clip.max_norm != 0 || options().clip.error_if_nonfinite)
    throw UsageError(
        "the trainer has a clip already. Keep one of its options' `clip` and one `clip_with`.");
}

template <class Place>
LossScaler<Place>* Trainer<Place>::scaler() const {
  for (Optimizer<Place> const* const each : optimizers_) {
    if (LossScaler<Place>* const found = each->scaler()) return found;
  }
  return nullptr;
}

template <class Place>
void Trainer<Place>::with_averaged_weights(Callback<void()> work) {
  require_on_time("use the averaged weights");
  with_averages_from(0, work);
}

template <class Place>
void Trainer<Place>::with_averages_from(std::size_t part, Callback<void()> work) {
  // An average of no updates is the weights, however they have been written since it was made.
  if (part == emas_.size() || !emas_[part]->is_used()) return work();
  emas_[part]->swapped_in(stream_, [&] { with_averages_from(part + 1, work); });
}

template <class Place>
float const* Trainer<Place>::loss_scale() {
  LossScaler<Place> const* const used = scaler();
  return used == nullptr ? nullptr : used->scale(stream_);
}

template <class Place>
State Trainer<Place>::tensors(State const& kept) {
  State all;
  std::set<TensorInfo const*> listed;
  for (ShardedModelBase<Place>* const part : parts_) {
    all.add(*part);
    for (Shard const& shard : part->shards()) listed.insert(shard.tensor);
  }
  auto const add_numbered = [&](char const* kind, auto const& sources) {
    for (std::size_t i = 0; i < sources.size(); ++i) {
      State const own{*sources[i]};
      all.add(i == 0 ? own : prefixed(detail::concat(kind, '_', i, '.'), own));
    }
  };
  add_numbered("optimizer", optimizers_);
  add_numbered("ema", emas_);

  Listing const entries = kept.list({group(), ViewChoice{}});
  for (ListedTensor const& tensor : entries.tensors) {
    for (Origin::Part const& part : tensor.origin.parts) listed.insert(part.tensor);
  }
  auto const add_unlisted = [&](SourceRef const& source) {
    std::set<std::string> names;
    for (Shard const& shard : source.shards()) {
      if (listed.insert(shard.tensor).second) names.insert(shard.tensor->name);
    }
    if (names.empty()) return;
    all.add(selected(source,
                     [names](TensorInfo const& tensor) { return names.contains(tensor.name); }));
  };
  if (LossScaler<Place>* const used = scaler()) add_unlisted(*used);
  for (Optimizer<Place> const* const each : optimizers_) add_unlisted(each->source());
  // An optimizer that only the user steps, or that updates in backward, is among what is kept.
  for (SourceRef const& source : entries.sources()) {
    if (SourceRef const* const trained = source.status()->trained) add_unlisted(*trained);
  }
  return all;
}

template <class Place>
void Trainer<Place>::idle(int stage, Pass pass) {
  if (pass == Pass::forward) {
    for (ShardedModelBase<Place>* const part : parts_) part->idle(stage, pass, stream_);
    return;
  }
  // A rank with data begins every part's pass before it visits any, and goes through them
  // backwards.
  begin_backward(stage, {.weight = 0});
  for (auto part = parts_.rbegin(); part != parts_.rend(); ++part)
    (*part)->idle_units(stage, pass, stream_);
}

template <class Place>
void Trainer<Place>::begin_backward(int stage, MicroBatch const& batch) {
  for (ShardedModelBase<Place>* const part : parts_)
    part->begin_backward_pass(stage, batch, stream_);
}

template <class Place>
Index Trainer<Place>::backward_passes() const {
  Index passes = 0;
  for (ShardedModelBase<Place> const* const part : parts_) passes += part->status()->passes;
  return passes;
}

template <class Place>
Scope Trainer<Place>::no_sync() {
  if (parts_.size() == 1) return parts_.front()->no_sync();
  auto const modes = std::make_shared<std::vector<Scope>>();
  for (ShardedModelBase<Place>* const part : parts_) modes->push_back(part->no_sync());
  return Scope{[modes] { modes->clear(); }};
}

template <class Place>
float Trainer<Place>::read(float const* loss) {
  float value = 0;
  if (loss != nullptr)
    detail::read_back(parts_.front()->group(), &value, loss, sizeof(value), stream_);
  return value;
}

template <class Place>
bool Trainer<Place>::has_own_schedule() const {
  return std::ranges::any_of(optimizers_, &Optimizer<Place>::has_schedule);
}

template <class Place>
void Trainer<Place>::schedule(Callback<double(double)> rate) {
  for (Optimizer<Place>* const each : optimizers_) each->scale_rates(rate);
}

template <class Place>
StepReport Trainer<Place>::begin_run() {
  StepReport const report = late_report_.read_again(optimizer().last_report(stream_));
  for (auto const& average : emas_) {
    if (!average->is_used()) average->reset(stream_);  // The weights may have been written since.
  }
  return report;
}

template <class Place>
std::optional<HostChannel> Trainer<Place>::other_stages() const {
  for (Optimizer<Place> const* const each : optimizers_) {
    if (Group<Place> const* const stages = each->stages()) return stages->host();
  }
  return std::nullopt;
}

template <class Place>
void Trainer<Place>::discard() {
  shardlib::discard(optimizers_, stream_);
  clear_untrained_parts();
}

template <class Place>
void Trainer<Place>::clear_untrained_parts() {
  for (ShardedModelBase<Place>* const part : parts_) {
    if (part->has_pending_gradients() && part->status()->awaited == nullptr)
      part->clear_gradients(stream_);
  }
}

template <class Place>
void Trainer<Place>::update(detail::Votes own) {
  PendingReport<Place> const pending = late_report_.step(
      optimizers_, clipper_ ? clipper_() : detail::ClipperRef<Place>{options().clip}, own, stream_);
  clear_untrained_parts();
  for (auto const& average : emas_) average->update(pending);
}

template <class Place>
bool Trainer<Place>::can_run_on() const {
  return Place::memory == Memory::device &&
         optimizer().group().lineage().has_ranks_of(group().lineage());
}

}  // namespace shardlib
