#pragma once

#include <cmath>
#include <numbers>
#include <vector>

#include "sequences/script.hpp"

namespace test {

/// What a script should give: one rank, in double precision, with none of the library's code.
class Reference {
 public:
  struct Tensor {
    std::vector<double> weights, average, gradient, first_moment, second_moment;
    Index updates = 0;
    bool is_frozen = false;
    bool is_used = false;
    bool is_reached = false;
  };
  struct Report {
    bool is_skipped;
    double norm, loss, weight, scale;
  };

  explicit Reference(Script const& script) : script_{&script}, updates_(script.optimizers.size()) {
    if (script.scaler_on >= 0) scale = first_scale;
    for (std::size_t t = 0; t < script.tensors.size(); ++t) {
      std::vector<double> const zeros(static_cast<std::size_t>(script.tensors[t].size));
      Tensor& tensor = tensors.emplace_back(Tensor{zeros, zeros, zeros, zeros, zeros});
      for (std::size_t i = 0; i < zeros.size(); ++i)
        tensor.average[i] = tensor.weights[i] = first_weight(t, static_cast<Index>(i));
    }
  }

  /// Micro-batch m runs on rank m mod `ranks`, which matters only to the averaged buffer.
  void passes(Action const& action, int ranks) {
    has_gradients = true;
    buffers_.resize(static_cast<std::size_t>(ranks));
    for (std::size_t m = 0; m < action.batches.size(); ++m) {
      MicroBatchPlan const& batch = action.batches[m];
      if (batch.weight != 0) buffers_[m % buffers_.size()] = batch.number;
      weight_ += batch.weight;
      loss_ += batch.weight * loss_of(batch.number);
      for (std::size_t t = 0; t < tensors.size(); ++t) {
        Tensor& tensor = tensors[t];
        if ((action.mask >> script_->tensors[t].unit & 1U) != 0 || tensor.is_frozen) continue;
        tensor.is_reached = true;
        if (batch.weight == 0 || (batch.unused >> t & 1U) != 0) continue;
        tensor.is_used = true;
        for (std::size_t i = 0; i < tensor.gradient.size(); ++i) {
          tensor.gradient[i] +=
              batch.overflows ? INFINITY
                              : batch.weight * gradient_of(batch.number, t, static_cast<Index>(i));
        }
      }
    }
  }

  /// Whether any of these optimizers' tensors has had a backward pass.
  [[nodiscard]] bool has_work_for(std::vector<int> const& turn) const {
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      if (is_in(turn, t) && tensors[t].is_reached && !tensors[t].is_frozen) return true;
    }
    return false;
  }

  Report step(std::vector<int> const& turn, Action const& action) {
    average_buffer();
    double const norm = weight_ == 0 ? 0 : norm_of(turn, action.norm);
    Report const report{weight_ == 0 || !std::isfinite(norm), norm,
                        weight_ == 0 ? 0 : loss_ / weight_, weight_, scale};
    has_overflowed_ |= !std::isfinite(norm);
    has_updated_ |= !report.is_skipped;
    if (report.is_skipped && has_gradients) buffer = settled_buffer_;
    if (report.is_skipped) return report;
    double const clip = action.number > 0 ? std::min(1.0, action.number / (norm + 1e-6)) : 1;
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      if (takes_part(turn, t)) update(t, clip / weight_);
    }
    for (int const optimizer : turn) ++updates_[static_cast<std::size_t>(optimizer)];
    return report;
  }

  void blend() {
    blends_ = blends_ * ema_decay + 1;
    double const rate = script_->is_unbiased ? 1 / blends_ : 1 - ema_decay;
    for (Tensor& tensor : tensors) {
      for (std::size_t i = 0; i < tensor.weights.size(); ++i)
        tensor.average[i] += (tensor.weights[i] - tensor.average[i]) * rate;
    }
  }

  /// Any access to the shards averages the buffer.
  void average_buffer() {
    double sum = 0;
    int count = 0;
    for (std::optional<double> const& own : buffers_) {
      sum += own.value_or(0);
      count += own ? 1 : 0;
    }
    if (count == 0 || std::exchange(averaged_at_, weight_) == weight_) return;
    buffer = sum / count;
    for (std::optional<double>& own : buffers_) own = own ? std::optional{buffer} : std::nullopt;
  }

  /// `undoes` if no optimizer has had the gradients.
  void clear(bool undoes) {
    settled_buffer_ = buffer = undoes ? settled_buffer_ : buffer;
    buffers_.clear();
    averaged_at_ = weight_ = loss_ = 0;
    has_gradients = false;
    for (Tensor& tensor : tensors) {
      std::ranges::fill(tensor.gradient, 0);
      tensor.is_used = tensor.is_reached = false;
    }
    if (script_->scaler_on >= 0) adapt_scale();
  }

  std::vector<Tensor> tensors;
  double buffer = 0;
  double rate_factor = 1;
  double scale = 1;
  bool has_gradients = false;

 private:
  [[nodiscard]] bool is_in(std::vector<int> const& turn, std::size_t t) const {
    return std::ranges::count(turn, script_->tensors[t].optimizer) > 0;
  }
  [[nodiscard]] bool takes_part(std::vector<int> const& turn, std::size_t t) const {
    return is_in(turn, t) && tensors[t].is_used && !tensors[t].is_frozen;
  }

  [[nodiscard]] double norm_of(std::vector<int> const& turn, sl::Norm kind) const {
    double total = 0;
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      if (!takes_part(turn, t)) continue;
      for (double const sum : tensors[t].gradient) {
        double const size = std::abs(sum / weight_);
        total = kind == sl::Norm::max ? std::max(total, size)
                                      : total + (kind == sl::Norm::l1 ? size : size * size);
      }
    }
    return kind == sl::Norm::l2 ? std::sqrt(total) : total;
  }

  [[nodiscard]] double rate_of(TensorPlan const& plan) const {
    auto const optimizer = static_cast<std::size_t>(plan.optimizer);
    double const base = plan.is_held_still ? 0 : script_->optimizers[optimizer].lr * rate_factor;
    auto const step = static_cast<double>(updates_[optimizer]);
    if (!script_->has_schedule) return base;
    if (step < warmup_steps) return base * (step + 1) / warmup_steps;
    double const floor = std::min(base, least_rate);
    return floor +
           (base - floor) *
               (1 + std::cos(std::numbers::pi *
                             std::min(1.0, (step - warmup_steps) / (total_steps - warmup_steps)))) /
               2;
  }

  void update(std::size_t t, double factor) {
    Tensor& tensor = tensors[t];
    OptimizerPlan const& rule =
        script_->optimizers[static_cast<std::size_t>(script_->tensors[t].optimizer)];
    double const rate = rate_of(script_->tensors[t]);
    auto const count = static_cast<double>(++tensor.updates);
    for (std::size_t i = 0; i < tensor.weights.size(); ++i) {
      double const gradient = tensor.gradient[i] * factor;
      double& weight = tensor.weights[i];
      double& mean = tensor.first_moment[i];
      double& square = tensor.second_moment[i];
      if (rule.is_adamw) {
        mean = 0.9 * mean + 0.1 * gradient;
        square = 0.999 * square + 0.001 * gradient * gradient;
        weight -= rate * (rule.weight_decay * weight +
                          mean / (1 - std::pow(0.9, count)) /
                              (std::sqrt(square / (1 - std::pow(0.999, count))) + adam_eps));
      } else {
        mean = rule.momentum * mean + gradient + rule.weight_decay * weight;
        weight -= rate * mean;
      }
    }
  }

  void adapt_scale() {
    if (has_overflowed_) {
      scale /= 2;
      clean_steps_ = 0;
    } else if (has_updated_ && ++clean_steps_ == growth_interval) {
      scale *= 2;
      clean_steps_ = 0;
    }
    has_overflowed_ = has_updated_ = false;
  }

  Script const* script_;
  std::vector<Index> updates_;
  /// By rank, if it has had data.
  std::vector<std::optional<double>> buffers_;
  double averaged_at_ = 0;
  double settled_buffer_ = 0;
  double weight_ = 0;
  double loss_ = 0;
  double blends_ = 0;
  Index clean_steps_ = 0;
  bool has_overflowed_ = false;
  bool has_updated_ = false;
};

}  // namespace test
