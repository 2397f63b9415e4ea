#pragma once

#include "llama/engine/gate.hpp"
#include "llama/engine/linear.hpp"

namespace lm::llama {

/// One grain of a gated perceptron's two layers, or of their gradients.
template <class U>
struct PerceptronLayers {
  Linear<U> in;
  Linear<U> out;
};

/// One grain of a gated perceptron, on some rows. Each pass leaves an addend of its result.
template <class Device, class T>
struct Perceptron {
  void forward(float* addend) const {
    if (layers.in.bias != nullptr) {
      linear(device, layers.in, input, rows, scratch.product);
      device.map(rows, 2 * kept.width, Cast<float, T>{scratch.product, kept.inner, 2 * kept.width});
    } else {
      Matrix<T> const weight = matrix(layers.in.weight);
      multiply(device, Matrix<T>{input, rows, weight.columns}, weight.transposed(), kept.inner);
    }
    device.map(rows, kept.width, Gate<T>{kept.inner, kept.gated, kept.width});
    linear(device, layers.out, kept.gated, rows, addend);
  }

  void backward(T const* output_gradient, PerceptronLayers<T> const& gradients,
                float* addend) const {
    linear_backward(device, layers.out, gradients.out, kept.gated, rows, output_gradient,
                    scratch.product);
    device.map(rows, kept.width,
               GateBackward<T>{kept.inner, scratch.product, scratch.operand, kept.width});
    linear_backward(device, layers.in, gradients.in, input, rows, scratch.operand, addend);
  }

  Device& device;
  Scratch<T> const& scratch;
  PerceptronLayers<T const> layers;
  T const* input;
  Index rows;
  InnerActivations<T> kept;
};

/// The second branch of a block that has no experts. Both passes return the rank's own rows of
/// their result.
template <class Device, class T>
class PerceptronBranch {
 public:
  PerceptronBranch(Context<Device, T>& context, Block const& block, BlockActivations<T> const& kept,
                   Weights<T> weights)
      : context_{context}, block_{block}, kept_{kept}, weights_{weights} {}

  [[nodiscard]] float* forward() const {
    for (int k = 0; k < context_.grains(); ++k) grain(k).forward(context_.line.addend(k));
    return context_.line.sum_into_own_rows();
  }

  [[nodiscard]] float* backward(T const* output_gradient, Gradients<T> gradients) const {
    for (int k = 0; k < context_.grains(); ++k)
      grain(k).backward(output_gradient, layers(gradients, k), context_.line.addend(k));
    return context_.line.sum_into_own_rows();
  }

 private:
  template <class U>
  [[nodiscard]] PerceptronLayers<U> layers(sl::UnitView<U> const& tensors, int k) const {
    return {first_layer(tensors, block_.perceptron_in, k),
            second_layer(tensors, block_.perceptron_out, k)};
  }

  [[nodiscard]] Perceptron<Device, T> grain(int k) const {
    return {context_.device,      context_.memory.scratch,
            layers(weights_, k),  kept_.perceptron_norm.output,
            context_.line.rows(), kept_.perceptron[k]};
  }

  Context<Device, T>& context_;
  Block const& block_;
  BlockActivations<T> const& kept_;
  Weights<T> weights_;
};

}  // namespace lm::llama
