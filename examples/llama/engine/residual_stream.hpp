#pragma once

#include "llama/engine/linear.hpp"
#include "llama/engine/rms_norm.hpp"

namespace lm::llama {

/// What happens between branches, in the rank's own rows.
template <class Device, class T>
class ResidualStream {
 public:
  explicit ResidualStream(Context<Device, T>& context)
      : context_{context}, device_{context.device}, line_{context.line} {}

  /// The stream's gradient, which each branch's backward pass adds to.
  [[nodiscard]] float* gradient() const { return line_.own_part(context_.memory.residual); }

  void copy(float const* from, float* to) const {
    device_.map(own_rows(), width(), Cast<float, float>{from, to, width()});
  }

  template <class U>
  void drop_out(U* values, int layer, Dropout::Site site) const {
    drop(device_,
         context_.batch.dropout.at(layer, site, {line_.rows(), width()}, 0, line_.own_rows()),
         values, own_rows(), width());
  }

  void normalise(NormActivations<T> const& kept, sl::TensorView<T const> const& weight) const {
    rms_norm(device_, state_of(kept, {0, own_rows()}), weight.data(), context_.epsilon(),
             line_.own_part(kept.output));
    line_.gather_rows(kept.output);
  }

  /// It overwrites the output's gradient, and adds the input's to the stream's.
  void normalise_backward(NormActivations<T> const& kept, sl::TensorView<T const> const& weight,
                          sl::TensorView<T> const& weight_gradient, float* output_gradient) const {
    sl::HeldGrains const& grains = context_.memory.sizes.token_grains;
    std::vector<float*> const& addends = context_.memory.norm_addends.front();
    for (int k = 0; k < grains.size(); ++k) {
      sl::Range const run = grains.run(line_.rows(), k);
      Index const first = run.begin - line_.own_rows().begin;
      NormBackward<T> const norm{state_of(kept, {first, first + run.size()}), weight.data(),
                                 output_gradient + first * width(),
                                 context_.memory.scratch.row_values};
      rms_norm_backward(device_, norm, addends[k]);
    }
    line_.sum_gradient(addends, line_.splits_rows(), weight_gradient);
    device_.map(own_rows(), width(), Add<float>{gradient(), output_gradient, width(), width()});
  }

  /// Where a branch ends.
  struct End {
    int layer;
    Dropout::Site site;
    std::optional<sl::TensorId> bias;
  };

  /// Adds a branch's output to one point of the stream, which gives the next.
  void join(End const& end, Weights<T> weights, float const* before, float* branch,
            float* after) const {
    if (end.bias) add_bias(device_, weights[*end.bias].data(), branch, own_rows(), width());
    drop_out(branch, end.layer, end.site);
    device_.map(own_rows(), width(), Join{before, branch, after, width()});
  }

  /// Returns every row of the gradient of the branch's output.
  [[nodiscard]] T const* join_backward(End const& end, Gradients<T> gradients) const {
    T* const all = context_.memory.branch_gradient;
    device_.map(own_rows(), width(), Cast<float, T>{gradient(), line_.own_part(all), width()});
    drop_out(line_.own_part(all), end.layer, end.site);
    line_.gather_rows(all);
    if (end.bias)
      add_bias_backward(device_, Matrix<T>{all, line_.rows(), width()},
                        gradients[*end.bias].data());
    return all;
  }

 private:
  [[nodiscard]] int width() const { return context_.config.width; }
  [[nodiscard]] Index own_rows() const { return line_.own_rows().size(); }

  [[nodiscard]] NormState state_of(NormActivations<T> const& kept, sl::Range rows) const {
    return {{rows.size(), 1, width(), width()},
            kept.input + rows.begin * width(),
            kept.inverse_root + rows.begin};
  }

  Context<Device, T>& context_;
  Device& device_;
  TensorLine<typename Device::Place>& line_;
};

}  // namespace lm::llama
