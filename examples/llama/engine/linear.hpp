#pragma once

#include "llama/engine/context.hpp"

namespace lm::llama {

/// One grain of a linear layer, or of its gradient. The weight is [outputs, inputs].
template <class U>
struct Linear {
  sl::TensorView<U> weight;
  U* bias = nullptr;
};

/// Of a branch's first layer, whose bias is split as its outputs are.
template <class U>
Linear<U> first_layer(sl::UnitView<U> const& tensors, Layer const& layer, int k) {
  return {tensors.grain(layer.weight, k),
          layer.bias ? tensors.grain(*layer.bias, k).data() : nullptr};
}

/// Of its second, whose bias belongs to no grain.
template <class U>
Linear<U> second_layer(sl::UnitView<U> const& tensors, Layer const& layer, int k) {
  return {tensors.grain(layer.weight, k)};
}

template <class Device, class T>
void add_bias(Device& device, T const* bias, float* values, Index rows, Index columns) {
  auto const width = static_cast<int>(columns);
  if (bias != nullptr) device.map(rows, width, Add<T>{values, bias, 0, width});
}

template <class Device, class T>
void add_bias_backward(Device& device, Matrix<T> const& output_gradient, T* bias_gradient) {
  auto const width = static_cast<int>(output_gradient.columns);
  device.sum_columns(output_gradient.rows, width, Read<T>{output_gradient.data, width},
                     bias_gradient);
}

template <class Device, class T>
void linear(Device& device, Linear<T const> const& layer, T const* input, Index rows,
            float* output) {
  Matrix<T> const weight = matrix(layer.weight);
  multiply(device, Matrix<T>{input, rows, weight.columns}, weight.transposed(), output);
  add_bias(device, layer.bias, output, rows, weight.rows);
}

template <class Device, class T>
void linear_backward(Device& device, Linear<T const> const& layer, Linear<T> const& gradients,
                     T const* input, Index rows, T const* output_gradient, float* input_gradient) {
  Matrix<T> const weight = matrix(layer.weight);
  Matrix<T> const gradient{output_gradient, rows, weight.rows};
  if (gradients.bias != nullptr) add_bias_backward(device, gradient, gradients.bias);
  multiply(device, gradient.transposed(), Matrix<T>{input, rows, weight.columns},
           gradients.weight.data());
  multiply(device, gradient, weight, input_gradient);
}

}  // namespace lm::llama
