#pragma once

#include <shardlib/optim/clip.hpp>

#include <memory>
#include <set>

namespace shardlib::detail {

template <class Place>
GradientScaler<Place>::GradientScaler(std::vector<ParameterRef<Place>> const& parts)
    : Judge<Place>{parts.front().group},
      parts_{parts},
      work_{this->keep_object(std::make_shared<Work>())},
      factor_{this->keep(local_buffer<float>(this->group(), 1))} {
  std::set<void const*> seen;
  for (ParameterRef<Place> const& part : parts) {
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

template <class Place>
PendingReport<Place> GradientScaler<Place>::run(Norm norm, std::string_view label,
                                                Callback<void(StepReport*, float*)> decide,
                                                StreamRef<Place> stream) {
  this->begin_access(stream);
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    parts_[i].begin_access(stream);
    auto const* const blocks = work_.meters[i].measure(norm, label, stream);
    this->add({blocks, parts_[i].totals()}, norm, i == 0, stream);
  }
  this->hear_other_stages(norm, stream);
  this->conclude(norm, parts_.front().totals(), this->report(), stream);
  decide(this->report(), factor_);
  Loops<Place>::for_each_pack(stream, work_.tasks.list());
  this->close(stream);
  this->end_write(stream);
  return this->pending(stream);
}

}  // namespace shardlib::detail
