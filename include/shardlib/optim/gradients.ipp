#pragma once

#include <shardlib/optim/gradient_meter.hpp>
#include <shardlib/optim/gradients.hpp>

#include <algorithm>
#include <cmath>

namespace shardlib {

template <class Place>
StepReport Gradients<Place>::read() const {
  StepReport report{};
  detail::read_back(*group_, &report, report_, sizeof(report), stream_);
  return report;
}

template <class Place>
std::optional<double> Gradients<Place>::norm() const {
  StepReport const report = read();
  return report.skipped ? std::nullopt : std::optional{report.grad_norm};
}

template <class Place>
void Gradients<Place>::begin_clip(Norm norm, double max_norm) {
  if (norm != norm_) {
    throw UsageError("this clip needs the ", norm, " norm, but the step has measured the ", norm_,
                     " norm. Give the clipper a `norm()` that returns the clip's.");
  }
  if (has_changed_) {
    throw UsageError(
        "a clipper calls `clip` after it has changed the gradients, so the measured norm no longer "
        "holds. Find the factor from `norms()`, and call `scale`.");
  }
  note_change(detail::bit_cast<std::uint64_t>(max_norm));
}

template <class Place>
void Gradients<Place>::require_finite() const {
  std::vector<double> const largest = norms(Norm::max);
  for (std::size_t i = 0; i < largest.size(); ++i) {
    if (is_finite(largest[i])) continue;
    throw NumericError("a clipper's formula has made the gradient of ",
                       detail::quote(tensors()[i]->name),
                       " infinite or NaN. Guard its divisions and roots.");
  }
}

template <class Place>
void Gradients<Place>::note_change(std::uint64_t hash) {
  has_changed_ = true;
  group_->imply("a clipper's factor or formula", static_cast<Index>(hash >> 1));
}

template <class Place>
std::uint64_t Gradients<Place>::hash_of(double factor) {
  if (is_finite(factor) && factor >= 0)
    return detail::mix(0, detail::bit_cast<std::uint32_t>(static_cast<float>(factor)));
  throw UsageError("a clipper scales a gradient by ", factor,
                   ". Use a finite number of 0 or more.");
}

template <class Place>
void Gradients<Place>::scale(double factor) {
  note_change(hash_of(factor));
  shardlib::for_each(stream_, 1, detail::DecideClip<detail::FixedFactor>{{factor}, report_});
}

template <class Place>
void Gradients<Place>::scale(TensorInfo const& tensor, double factor) {
  note_change(detail::mix(hash_of(factor), detail::hash_text(tensor.name)));
  bool is_found = false;
  for (std::span<Parameter const> const shards : by_tensor()) {
    if (shards.front().master.tensor != &tensor) continue;
    if (factor != 1) transform_shards(detail::FixedFactor{factor}, shards);
    is_found = true;
  }
  if (is_found) return;
  throw UsageError("a clipper scales ", detail::quote(tensor.name),
                   ", which is not one of the step's `tensors()`. Pass one of those, and no copy.");
}

template <class Place>
std::span<std::span<Parameter const> const> Gradients<Place>::by_tensor() const {
  if (listed_) return listed_->by_tensor;
  auto const listed = std::make_shared<Listed>(Listed{parameters()});
  std::span<Parameter const> const all = listed->parameters;
  for (auto first = all.begin(), next = first; first != all.end(); first = next) {
    while (next != all.end() && next->master.tensor == first->master.tensor) ++next;
    listed->by_tensor.emplace_back(first, next);
  }
  listed_ = listed;
  return listed->by_tensor;
}

template <class Place>
std::vector<TensorInfo const*> Gradients<Place>::tensors() const {
  std::vector<TensorInfo const*> all;
  for (std::span<Parameter const> const shards : by_tensor())
    all.push_back(shards.front().master.tensor);
  return all;
}

template <class Place>
std::vector<double> Gradients<Place>::norms(Norm kind) const {
  auto const all = by_tensor();
  StepReport const report = read();
  if (report.skipped) return {};
  std::vector<detail::ExactSum> own;
  for (std::span<Parameter const> const shards : all) {
    detail::GradientMeter<Place> meter{*group_, {shards.begin(), shards.end()}, nullptr, kind};
    group_->synchronize(group_->stream());
    detail::read_back(*group_, &own.emplace_back(), meter.measure(kind, stream_),
                      sizeof(detail::ExactSum), stream_);
  }
  std::vector<detail::ExactSum> sums(own.size());
  for (auto const& theirs : group_->host().all_gather_lists("the norms of tensors", own)) {
    for (std::size_t i = 0; i < std::min(sums.size(), theirs.size()); ++i)
      sums[i] = sums[i] + theirs[i];
  }
  std::vector<double> norms;
  for (detail::ExactSum const& sum : sums) {
    double const of_sum = kind == Norm::max
                              ? detail::bit_cast<float>(static_cast<std::uint32_t>(sum.largest))
                          : kind == Norm::l2 ? std::sqrt(sum.value())
                                             : sum.value();
    norms.push_back(of_sum / (report.total_weight * report.loss_scale));
  }
  return norms;
}

}  // namespace shardlib
