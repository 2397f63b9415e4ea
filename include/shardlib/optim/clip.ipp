#pragma once

#include <shardlib/optim/clip.hpp>

#include <memory>
#include <set>

namespace shardlib::detail {

template <class Place>
GradientScaler<Place>::GradientScaler(std::vector<ParameterRef<Place>> const& parts, bool may_clip)
    : NormReducer<Place>{parts.front().group()},
      parts_{parts},
      work_{this->keep_object(std::make_shared<Work>())},
      factor_{this->keep(local_buffer<float>(this->group(), 1))},
      may_clip_{may_clip} {
  std::set<void const*> seen;
  for (ParameterRef<Place> const& part : parts) {
    this->join(part);
    std::vector<Parameter> own;
    for (Parameter const& parameter : part.parameters()) {
      if (parameter.master.part.empty() || !seen.insert(parameter.gradient).second) continue;
      own.push_back(parameter);
      work_.tasks.add({{parameter.gradient, parameter.gradient_dtype}, factor_},
                      parameter.master.part.size());
    }
    work_.meters.emplace_back(part.group(), std::move(own));
    part.group().synchronize(part.group().stream());
  }
  work_.tasks.upload(this->group().stream(), this->group().allocator());
  this->group().synchronize(this->group().stream());
}

template <class Place>
PendingReport<Place> GradientScaler<Place>::run(Norm norm, std::string_view label,
                                                Callback<void(StepReport*, float*)> decide,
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
  this->begin_judging(terms);
  this->begin_access(stream);
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    parts_[i].begin_access(stream.native());
    SharedNorm const* const shared = this->share(
        work_.meters[i].measure(norm, stream), norm, label,
        static_cast<std::uint64_t>(parts_[i].status()->number), terms.scaler != nullptr, stream);
    this->add(reading_of(shared, parts_[i], parts_, std::identity{}), norm, i == 0, stream);
  }
  this->hear_other_stages(norm, stream);
  this->conclude(norm, parts_.front().totals(), this->report(), stream);
  decide(this->report(), factor_);
  Loops<Place>::for_each_pack(stream, work_.tasks.list());
  this->count_overflow(stream);
  this->announce(stream);
  bool const has_adapted =
      terms.scaler != nullptr && this->adapt_scale(*terms.scaler, this->report(), stream);
  for (ParameterRef<Place> const& part : parts_) {
    SourceStatus& status = *part.status();
    status.access = std::max(status.access, SourceStatus::Access::after_a_clip);
    if ((may_clip_ || has_adapted) && status.has_gradients)
      status.spender = SourceStatus::Spender::clipper;
  }
  this->has_stepped = true;
  this->end_write(stream);
  return this->pending(stream);
}

}  // namespace shardlib::detail
