#pragma once

#include <shardlib/train/stage_loop.hpp>
#include <shardlib/train/training.hpp>

#include <set>

namespace shardlib {

SHARDLIB_BODY void Training::add(TrainerCallback& callback) {
  auto const place =
      std::ranges::upper_bound(callbacks_, callback.order(), {}, &TrainerCallback::order);
  callbacks_.insert(place, &callback);
  if (has_just_resumed()) late_callbacks_.push_back(&callback);
  has_new_callback_ = true;
}

SHARDLIB_BODY std::vector<double> const& Training::train(Index epochs, Index log_interval,
                                                         std::optional<Index> max_steps,
                                                         std::optional<Index> steps_per_epoch) {
  limits_ = {epochs, log_interval, max_steps, steps_per_epoch};
  prepare();
  Scope const listening =
      options_.stop_signals != nullptr ? options_.stop_signals->listen() : Scope{nullptr};
  notify(&TrainerCallback::train_begin);
  while (sampler_->epoch() < epochs && has_steps_left() && !agree_on_stopping()) run_epoch();
  notify(&TrainerCallback::train_end);
  return losses_;
}

SHARDLIB_BODY double Training::evaluate(Index samples, Forward const& forward) {
  require_on_time("evaluate");
  Sampler order{samples, {.micro_batch = sampler_->options().micro_batch, .shuffle = false}};
  Totals sum{0, 0};
  with_averaged_weights([&] {
    Index const rounds = order.begin_step(samples, data_group_.size());
    auto const batch_of = [&](Index round) { return own_batch(order, round); };
    detail::StageLoop* const stages = stage_loop();
    auto const tally = [&](Batch const& own) {
      MicroBatch const result = run_forward(own, forward);
      if (stages == nullptr || own.work.stage + 1 == stages->shape().stages) add_round(sum, result);
      return result;
    };
    if (stages != nullptr) return stages->evaluate(rounds, batch_of, tally);
    for (Index round = 0; round < rounds; ++round) tally(batch_of(round));
  });
  // Callbacks decide by this, so the model places of a mesh must not differ even by rounding. Only
  // the ranks of the last stage have a weight, and the first of them speaks for all.
  sum = std::ranges::max(group_.host().all_gather("the loss of an evaluation", sum), {},
                         &Totals::weight);
  return sum.weight == 0 ? not_a_number : sum.loss / sum.weight;
}

SHARDLIB_BODY State Training::state(std::optional<ViewKind> view) {
  require_on_time("save, load or list the state");
  read_report();
  State kept = kept_;
  for (TrainerCallback* const callback : callbacks_)
    kept.add(prefixed("callback.", callback->state()));
  State all{mapping_ ? mapped(tensors(kept), mapping_) : tensors(kept),
            sampler_->state(),
            value("trainer.step", step_),
            value("trainer.step_in_epoch", step_in_epoch_),
            value(detail::validation_loss_name, saved_validation_),
            value("trainer.optional.loss", report_.loss),
            value("trainer.optional.lr", report_.lr),
            kept};
  return in_view({view.value_or(own_view())}, std::move(all));
}

SHARDLIB_BODY std::optional<Index> Training::last_step() const {
  std::optional<Index> const& by_epochs = end_of_epochs_;
  if (!by_epochs || !limits_.max_steps) return by_epochs ? by_epochs : limits_.max_steps;
  return std::min(*by_epochs, *limits_.max_steps);
}

SHARDLIB_BODY Index Training::global_batch() const {
  if (options_.global_batch > 0) return options_.global_batch;
  return options_.accumulation * sampler_->options().micro_batch * data_group_.size();
}

SHARDLIB_BODY std::optional<Index> Training::find_end_of_epochs() const {
  if (limits_.epochs == endless) return std::nullopt;
  auto const until = [&](Index epoch) { return sampler_->steps_until(epoch, global_batch()); };
  std::optional<Index> const uncut = until(limits_.epochs);
  if (!limits_.steps_per_epoch) return uncut ? std::optional{step_ + *uncut} : std::nullopt;
  Index const epoch = sampler_->epoch();
  if (epoch >= limits_.epochs) return step_;
  Index const most = *limits_.steps_per_epoch;
  Index const now = until(epoch + 1).value_or(endless);
  Index const later = std::clamp<Index>(uncut ? until(epoch + 2).value_or(0) - now : most, 1, most);
  return step_ + std::min(now, std::max<Index>(most - step_in_epoch_, 1)) +
         times(limits_.epochs - epoch - 1, later);
}

SHARDLIB_BODY void Training::prepare() {
  constexpr std::string_view what = "the options of a trainer";
  std::string description;
  group_.host().together(what, [&] {
    check_options();
    end_of_epochs_ = find_end_of_epochs();
    schedule_ = detail::schedule_for(
        options_, has_own_schedule(),
        limits_.max_steps.value_or(end_of_epochs_.value_or(times(limits_.epochs, 10000))));
    description = describe();
  });
  group_.host().agree(what, description);
  load_late_callbacks();
  StepReport const last = std::exchange(report_, begin_run());
  // After a load the optimizer knows neither.
  if (step_ > 0) std::tie(report_.loss, report_.lr) = std::pair{last.loss, last.lr};
  epoch_ = sampler_->epoch();
  wish_ = stop_ = Stop::none;
}

SHARDLIB_BODY void Training::load_late_callbacks() {
  if (!has_just_resumed()) return;
  State late;
  for (TrainerCallback* const callback : std::exchange(late_callbacks_, {}))
    late.add(prefixed("callback.", callback->state()));
  if (std::ranges::max(group_.host().all_gather("the callbacks to load", late.empty() ? 0 : 1)) > 0)
    shardlib::load(group_, loaded_, late, {.strict = false});
}

SHARDLIB_BODY void Training::check_options() const {
  auto const require = [](char const* name, Index value, Index least) {
    if (value < least) throw UsageError(name, " is ", value, ". Use ", least, " or more.");
  };
  require("epochs", limits_.epochs, 0);
  require("log_interval", limits_.log_interval, 1);
  require("max_steps", limits_.max_steps.value_or(0), 0);
  require("steps_per_epoch", limits_.steps_per_epoch.value_or(1), 1);
  require("accumulation", options_.accumulation, 1);
  require("global_batch", options_.global_batch, 0);
  if (options_.global_batch > 0 && options_.accumulation > 1) {
    throw UsageError("global_batch and accumulation both set the size of a step. Give one.");
  }
  if (!passes_.forward || !passes_.backward) throw UsageError("a pass is missing. Give both.");
  options_.clip.validate();
}

SHARDLIB_BODY std::string Training::describe() const {
  SamplerOptions const& data = sampler_->options();
  std::string text = detail::concat(
      "epochs ", limits_.epochs, "\nmax_steps ", limits_.max_steps.value_or(-1),
      "\nsteps_per_epoch ", limits_.steps_per_epoch.value_or(-1), "\nsamples ",
      sampler_->samples().value_or(-1), "\nsamples in a step ", global_batch(), "\nmicro_batch ",
      data.micro_batch, "\nshuffle ", data.shuffle, "\nthe sampler's seed ", data.seed,
      "\nremainder ", static_cast<int>(data.remainder), "\nstep ", step_, " at sample ",
      sampler_->position(), " of epoch ", sampler_->epoch(), "\nno_sync ", options_.no_sync,
      "\nthe ", options_.clip.kind, " norm with max_norm ", options_.clip.max_norm,
      "\nerror_if_nonfinite ", options_.clip.error_if_nonfinite);
  for (Index const updates : {0, 1, 10, 1000, 100000}) {
    if (!schedule_ || updates >= last_step().value_or(1)) break;
    text += detail::concat("\na schedule that gives ", schedule_(1, updates), " at step ", updates);
  }
  return text;
}

SHARDLIB_BODY void Training::run_rounds(Index rounds) {
  for (Index round = 0; round < rounds; ++round) {
    Scope const mode = options_.no_sync && round + 1 < rounds ? no_sync() : Scope{nullptr};
    take_up(own_batch(*sampler_, round));
    notify_of_batch(&TrainerCallback::batch_begin);
    micro_batch_ = run_forward(batch_, passes_.forward);
    run_backward(batch_, micro_batch_);
    notify_of_batch(&TrainerCallback::batch_end);
  }
}

SHARDLIB_BODY void Training::run_stages(Index rounds, detail::StageLoop& stages) {
  auto const batch_of = [&](Index round) { return own_batch(*sampler_, round); };
  auto const forward = [&](Batch const& own) {
    take_up(own);
    if (stages.is_ranks_first(own.work.stage)) notify_of_batch(&TrainerCallback::batch_begin);
    return run_forward(batch_, passes_.forward);
  };
  auto const backward = [&](Batch const& own, MicroBatch const& result) {
    Scope const mode = options_.no_sync ? no_sync() : Scope{nullptr};
    take_up(own);
    run_backward(batch_, result);
  };
  stages.train(rounds, batch_of, forward, backward);
  // Only now does every stage know the losses.
  for (Index round = 0; round < rounds; ++round) {
    take_up(batch_of(round));
    micro_batch_ = {.loss = stages.loss_of(round)};
    notify_of_batch(&TrainerCallback::batch_end);
  }
}

SHARDLIB_BODY void Training::take_up(Batch const& own) {
  batch_ = own;
  batch_.loss_scale = loss_scale();
}

SHARDLIB_BODY void Training::notify_of_batch(void (TrainerCallback::*hook)(Training&)) {
  if (!batch_.samples.empty()) notify(hook);
}

SHARDLIB_BODY MicroBatch Training::run_forward(Batch const& own, Forward const& forward) {
  if (!own.samples.empty()) return forward(own);
  if (has_experts()) {
    forward(own);
  } else {
    stand_in(own.work.stage, Pass::forward);
  }
  return {.weight = 0};
}

SHARDLIB_BODY void Training::run_backward(Batch const& own, MicroBatch const& result) {
  has_own_data_ |= result.weight != 0;
  if (result.weight == 0 && !has_experts()) return stand_in(own.work.stage, Pass::backward);
  begin_backward(own.work.stage, result);
  Index const passes = backward_passes();
  passes_.backward(own);
  if (backward_passes() == passes) return;
  throw UsageError(
      "`backward` has begun a backward pass of the model, so its weight would count twice. "
      "Leave begin_backward_pass to the trainer.");
}

SHARDLIB_BODY void Training::stand_in(int stage, Pass pass) {
  if (passes_.by_stage && passes_.by_stage->idle) return passes_.by_stage->idle(stage, pass);
  if (passes_.idle) return passes_.idle(pass);
  idle(stage, pass);
}

SHARDLIB_BODY void Training::add_round(Totals& sum, MicroBatch const& own) {
  Totals const entry{own.weight,
                     own.weight == 0 ? 0 : (gives_sums() ? 1.0 : own.weight) * read(own.loss)};
  for (Totals const& part : data_group_.host().all_gather("the losses of an evaluation", entry))
    sum = {sum.weight + part.weight, sum.loss + part.loss};
}

SHARDLIB_BODY void Training::notify(void (TrainerCallback::*hook)(Training&)) {
  for (TrainerCallback* const callback : callbacks_) (callback->*hook)(*this);
}

SHARDLIB_BODY void Training::save(std::filesystem::path const& folder, std::optional<ViewKind> view,
                                  SaveOptions const& options) {
  shardlib::save(group_, folder, state(view), options);
}

SHARDLIB_BODY void Training::load(std::filesystem::path const& folder,
                                  std::optional<ViewKind> view) {
  State const all = state(view);
  TensorFiles const files = open_tensor_files(group_, folder);
  Listing listing;
  group_.host().together("the state to load", [&] { listing = all.list({group_}); });
  // The load is strict, but callbacks and the scaler may be missing on either side.
  std::set<std::string> unmatched;
  auto const toggle = [&](std::string const& name) {
    bool const is_optional = name.starts_with("callback.") || name.starts_with("loss_scaler.");
    if (is_optional && unmatched.erase(name) == 0) unmatched.insert(name);
  };
  for (auto const& tensor : listing.tensors) toggle(tensor.name());
  for (auto const& held : listing.values) toggle(held.name);
  for (auto const& tensor : files.tensors()) toggle(tensor.name);
  for (auto const& stored : files.values()) toggle(stored.first);
  shardlib::load(group_, files, all,
                 {.drop = [&](auto const& name) { return unmatched.contains(name); }});
  loaded_ = folder;
  late_callbacks_.clear();
}

}  // namespace shardlib
