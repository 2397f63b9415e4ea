#pragma once

#include <shardlib/optim/clip.hpp>

#include <memory>
#include <set>

namespace shardlib::detail {

template <class Place>
GradientScaler<Place>::GradientScaler(std::vector<ParameterRef<Place>> const& parts)
    : NormReducer<Place>{!parts.empty()
                             ? parts.front().group()
                             : throw UsageError("a clipper has no parts. Give it at least one.")},
      parts_{parts},
      work_{this->keep_object(std::make_shared<Work>())},
      factor_{this->keep(local_buffer<float>(this->group(), 1))} {
  std::set<void const*> seen;
  for (ParameterRef<Place> const& part : parts) {
    part.require_dense("a Clipper");
    this->join(part);
    SharedStage<Place> const stage = stage_of<Place>(*part.status());
    auto& tasks = work_.tasks.emplace_back(stage, 1);
    std::vector<Parameter> own;
    for (Parameter parameter : part.parameters()) {
      // A gradient that an earlier part has too is listed, so that ranks agree, but as empty.
      if (!parameter.master.part.empty() && !seen.insert(parameter.gradient).second)
        parameter.master.part = {};
      own.push_back(parameter);
      tasks.add(parameter.master.part.size(), [&](OffloadPlan::Section& section) {
        FloatArray const gradient{parameter.gradient, parameter.gradient_dtype};
        return Scale{section.of(gradient, parameter.master.memory, ArrayUse::update), factor_};
      });
    }
    tasks.upload(this->group());
    work_.meters.emplace_back(part.group(), std::move(own), stage);
    part.group().synchronize(part.group().stream());
  }
  this->group().synchronize(this->group().stream());
}

template <class Place>
PendingReport<Place> GradientScaler<Place>::clip(ClipperRef<Place> const& clipper,
                                                 StreamRef<Place> stream) {
  for (std::size_t i = 0; !is_checked_ && i < parts_.size(); ++i)
    this->require_counted_once(parts_[i]);
  is_checked_ = true;
  for (ParameterRef<Place> const& part : parts_) {
    if (part.status()->dropped == nullptr || part.status()->has_gradients) continue;
    throw UsageError("a step has cleared the gradient of ", quote(part.status()->dropped->name),
                     ", which it did not use. Clip, and run your own optimizer, before that step.");
  }
  typename NormReducer<Place>::Terms terms;
  this->add_terms(terms);
  this->require_unscaled(terms);
  this->begin_access(stream);
  auto const part_at = [&](std::size_t i) {
    return typename NormReducer<Place>::Part{
        this, &parts_[i], static_cast<std::uint64_t>(parts_[i].status()->number)};
  };
  auto const measure = [&](std::size_t i) {
    parts_[i].begin_access(stream.native());
    return work_.meters[i].measure(clipper.norm, stream);
  };
  auto const list = [&] {
    std::vector<Parameter> parameters;
    for (GradientMeter<Place> const& meter : work_.meters)
      for (Parameter const& parameter : meter.parameters()) parameters.push_back(parameter);
    return parameters;
  };
  this->reduce(parts_.size(), part_at, measure, terms, clipper.norm, clipper.label.data(), stream);
  this->run(clipper, list, stream);
  shardlib::for_each(stream, 1, NarrowFactor{this->report(), factor_});
  for (auto const& tasks : work_.tasks) tasks.run(stream);
  this->count_overflow(stream);
  this->announce(stream);
  bool const has_adapted =
      terms.scaler != nullptr && this->adapt_scale(*terms.scaler, this->report(), stream);
  for (ParameterRef<Place> const& part : parts_) {
    SourceStatus& status = *part.status();
    status.access = std::max(status.access, SourceStatus::Access::after_a_clip);
    if ((clipper.may_write || has_adapted) && status.has_gradients)
      status.spender = SourceStatus::Spender::clipper;
  }
  this->has_stepped = true;
  this->end_write(stream);
  return clipper.checked(this->pending(stream));
}

}  // namespace shardlib::detail
