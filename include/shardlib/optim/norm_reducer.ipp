#pragma once

#include <shardlib/optim/norm_reducer.hpp>

#include <algorithm>
#include <span>

namespace shardlib::detail {

template <class Place>
void NormReducer<Place>::use(LossScaler<Place>& scaler) {
  if (!takes_steps_)
    throw UsageError(
        "an optimizer that updates in backward cannot unscale or skip. Turn in_backward off, or "
        "use no loss scaler.");
  leave_scaler();
  scaler_ = &scaler;
  scaler.attach(*this, [](NormReducer& user) { user.leave_scaler(); });
  ++RankStatus::of(this->group().lineage()).scaler_users;
  for (auto const& source : sources_) source->is_declared_unscaled = false;
}

template <class Place>
void NormReducer<Place>::drop_scaler() {
  leave_scaler();
  for (auto const& source : sources_) source->is_declared_unscaled = true;
}

template <class Place>
void NormReducer<Place>::leave_scaler() {
  if (scaler_ == nullptr) return;
  std::erase(std::exchange(scaler_, nullptr)->users_, this);
  --RankStatus::of(this->group().lineage()).scaler_users;
  voted_at_.reset();
}

template <class Place>
void NormReducer<Place>::use(Mesh<Place> const& mesh, std::string_view pipeline) {
  use_stages(mesh, &mesh.along(pipeline));
}

template <class Place>
void NormReducer<Place>::use_stages(Mesh<Place> const& mesh, Group<Place> const* stages) {
  Lineage const& own = this->group().lineage();
  int const ranks = this->group().size();
  if (ranks == mesh.world().size()) return stages_.reset();  // the source's own norm spans them all
  if (stages != nullptr && ranks * stages->size() == mesh.world().size() &&
      own.ranks_shared_with(stages->lineage()).value_or(1) == 1) {
    stages_ = *stages;
    return;
  }
  std::vector<std::string> names;
  for (MeshAxis const& axis : mesh.axes()) {
    Group<Place> const& line = mesh.along(axis.name);
    if (&line != stages && own.ranks_shared_with(line.lineage()).value_or(1) < axis.size)
      names.push_back(quote(axis.name));
  }
  throw UsageError("the source is on ", ranks, " of the mesh's ", mesh.world().size(),
                   " ranks, so each place along ", shardlib::detail::join(names),
                   " would clip and skip by its own norm. If that is a pipeline, call use(mesh, "
                   "its name). Otherwise put the source on all ranks of a stage.");
}

template <class Place>
void NormReducer<Place>::limit_overflows(Index steps) {
  if (steps < 0) throw UsageError("the limit on overflows is ", steps, ". Use 0 for none.");
  max_overflows_ = steps;
}

template <class Place>
PendingReport<Place> NormReducer<Place>::last_report(StreamRef<Place> stream) const {
  this->begin_access(stream);
  return pending(stream);
}

template <class Place>
NormReducer<Place>::NormReducer(Group<Place> const& group)
    : OwnState<Place>{group},
      exchange_{this->keep_object(std::make_shared<NormExchange<Place>>(group))},
      tally_{this->keep(local_buffer<Tally>(group, 1))},
      report_{this->keep(local_buffer<StepReport>(group, 1))} {
  Place::zero(report_, sizeof(StepReport), group.stream());
}

template <class Place>
NormReducer<Place>::~NormReducer() {
  leave_scaler();
  leave_sources();
}

template <class Place>
void NormReducer<Place>::join(ParameterRef<Place> const& source) {
  require_same_ranks(this->group(), source.group());
  if (source.status()->has_outside_gradients)
    throw UsageError("the model has freed its gradient shards. Update it yourself, or keep them.");
  if (std::ranges::count(sources_, source.status()) > 0) return;
  sources_.push_back(source.status());
  source.status()->consumers.push_back(this);
}

template <class Place>
void NormReducer<Place>::keep_out_of_steps() {
  takes_steps_ = false;
  leave_sources();
}

template <class Place>
void NormReducer<Place>::leave_sources() {
  for (auto const& source : sources_) {
    std::erase(source->consumers, static_cast<Consumer*>(this));
    if (source->awaited != nullptr) source->end_step(false);
  }
}

template <class Place>
void NormReducer<Place>::require_counted_once(ParameterRef<Place> const& source) const {
  if (source.status()->is_guarded && !source.status()->is_callers_memory) return;
  // A tensor's shards are listed together, and ranks list the tensors in one order.
  std::vector<TensorInfo const*> listed;
  std::vector<Index> own;
  auto const enter = [&](Shard const& shard) {
    if (listed.empty() || listed.back()->name != shard.tensor->name) {
      listed.push_back(shard.tensor);
      own.resize(listed.size());
    }
    own.back() += shard.primary ? shard.part.size() : 0;
  };
  for (Parameter const& parameter : source.parameters()) enter(parameter.master);
  if (listed.empty()) std::ranges::for_each(source.shards(), enter);
  auto const all = source.group().host().all_gather_lists("the primary elements", own);
  if (std::ranges::any_of(all, [&](auto const& theirs) { return theirs.size() != own.size(); }))
    return;
  for (std::size_t i = 0; i < listed.size(); ++i) {
    TensorInfo const& tensor = *listed[i];
    Index count = 0;
    for (std::vector<Index> const& theirs : all) count += theirs[i];
    if (count <= tensor.shape.numel()) continue;
    throw UsageError("ranks hold ", count, " primary elements of ", quote(tensor.name),
                     ", which has ", tensor.shape.numel(),
                     ", so a norm would count some twice. Give each rank's `box` or `part`, and "
                     "set `primary` on only one of a set of replicas.");
  }
}

template <class Place>
void NormReducer<Place>::for_each_peer(Callback<void(NormReducer&)> visit) const {
  visit(const_cast<NormReducer&>(*this));
  for (auto const& source : sources_) {
    for (Consumer* const other : source->consumers) {
      if (other != this && !other->tensors.empty()) visit(*static_cast<NormReducer*>(other));
    }
  }
}

template <class Place>
void NormReducer<Place>::add_terms(Terms& terms) const {
  for_each_peer([&](NormReducer const& peer) {
    if (peer.stages_ && terms.stages == nullptr) terms.stages = &*peer.stages_;
    if (peer.scaler_ == nullptr) return;
    if (terms.scaler != nullptr && terms.scaler != peer.scaler_) {
      throw UsageError(
          "the optimizers of one step, or of one model, have two loss scalers. Give them the same "
          "one.");
    }
    terms.scaler = peer.scaler_;
  });
}

template <class Place>
void NormReducer<Place>::require_unscaled(Terms const& terms) const {
  for (auto const& source : sources_) {
    if (terms.scaler != nullptr) break;
    auto const has_scaler = [](Consumer* other) {
      return static_cast<NormReducer*>(other)->scaler_ != nullptr;
    };
    if (std::ranges::any_of(source->consumers, has_scaler))
      throw UsageError(
          "a clipper of these gradients has a loss scaler, but this step would not divide its "
          "scale out. Call use(scaler) on the optimizer.");
    source->require_unscaled(RankStatus::of(this->group().lineage()), !source->reports_passes);
  }
}

template <class Place>
void NormReducer<Place>::reduce(std::size_t count, Callback<Part(std::size_t)> part_at,
                                Callback<ExactSum*(std::size_t)> measure, Terms const& terms,
                                Norm norm, std::string_view label, StreamRef<Place> stream) {
  ++reports_;
  float const* const scale = terms.scaler == nullptr ? nullptr : terms.scaler->current(stream);
  Totals const* first_unit = nullptr;
  for (std::size_t i = 0; i < count; ++i) {
    auto const [reducer, source, settings] = part_at(i);
    SourceStatus const& status = *source->status();
    SharedNorm const* const shared = reducer->exchange_.share(
        measure(i), norm, label, mix(settings, scale != nullptr ? 1 : 0), votes_, stream);
    Reading reading{shared, source->totals(), nullptr, status.gives_sums, status.follows_a_model};
    reading.has_bad_weight = status.has_bad_weight;
    reading.has_ignored_weights = status.has_ignored_weights;
    if (status.is_a_unit && first_unit == nullptr) first_unit = reading.totals;
    if (status.is_a_unit) reading.first_unit = first_unit;
    for (std::size_t k = 0; k < count; ++k) {
      ParameterRef<Place> const& other = *part_at(k).source;
      if (other.status().get() == &status || !other.status()->reports_passes) continue;
      if (reading.beside == nullptr) reading.beside = other.totals();
      if (other.status()->ranks_per_batch > status.ranks_per_batch)
        reading.on_mesh = other.totals();
    }
    shardlib::for_each(stream, 1, AddReading{reading, norm, scale, i == 0, tally_});
  }
  if (terms.stages != nullptr) {
    std::span const fields{&tally_->power, sizeof(Tally) / sizeof(double)};
    terms.stages->all_reduce(fields, fields,
                             {.op = norm == Norm::max ? ReduceOp::max : ReduceOp::sum,
                              .label = "the norm across pipeline stages"},
                             stream);
  }
  for (std::size_t i = 0; i < count; ++i) {
    Part const part = part_at(i);
    // A clipper's one report has the totals of its first part.
    if (i > 0 && part.reducer == this) continue;
    shardlib::for_each(stream, 1,
                       Conclude{tally_, norm, scale, part.source->totals(), part.reducer->report_});
  }
}

template <class Place>
void NormReducer<Place>::count_overflow(StreamRef<Place> stream) {
  shardlib::for_each(stream, 1, CountOverflow{report_});
}

template <class Place>
void NormReducer<Place>::announce(StreamRef<Place> stream) const {
  for (auto const& source : sources_) {
    if (source->hear_verdict) source->hear_verdict(&report_->skipped, stream.native());
  }
}

template <class Place>
Index NormReducer<Place>::passes() const {
  Index sum = 0;
  for (auto const& source : sources_) sum += source->passes;
  return sum;
}

template <class Place>
bool NormReducer<Place>::holds_back(LossScaler<Place> const& scaler, bool if_unknown) const {
  return std::ranges::any_of(sources_, [&](auto const& source) {
    return source->reports_passes ? source->has_gradients && passes() != passes_at_vote_
                                  : if_unknown && voted_at_ != scaler.adaptations_;
  });
}

template <class Place>
bool NormReducer<Place>::adapt_scale(LossScaler<Place>& scaler, StepReport const* report,
                                     StreamRef<Place> stream) {
  // A reducer that comes round again shows that the others are not going to.
  bool const is_repeat = vote(scaler);
  bool is_awaited = false;
  for (NormReducer const* const user : scaler.users_) {
    user->for_each_peer(
        [&](NormReducer const& peer) { is_awaited |= peer.holds_back(scaler, !is_repeat); });
  }
  scaler.hear(report, !is_awaited, stream);
  return !is_awaited;
}

}  // namespace shardlib::detail
