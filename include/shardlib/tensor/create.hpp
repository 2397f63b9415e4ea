#pragma once

#include <shardlib/tensor/sharded_tensor.hpp>

#include <type_traits>
#include <utility>

// PyTorch's names for the common init ops. Each is collective.

namespace shardlib {
namespace detail {

/// Unlike `init::Full`, it keeps every bit of a 64-bit integer.
template <class T>
struct Constant {
  T value;
  SHARDLIB_HOST_DEVICE T operator()(RandomKey /*key*/, Index /*i*/) const { return value; }
};

}  // namespace detail

template <class T, class Spec, class Place>
ShardedTensor<T, Spec, Place> empty(Group<Place> const& group, Spec spec, Shape const& shape,
                                    TensorOptions const& options = {}) {
  return {group, std::move(spec), shape, init::Empty{}, options};
}

template <class T, class Spec, class Place>
ShardedTensor<T, Spec, Place> zeros(Group<Place> const& group, Spec spec, Shape const& shape,
                                    TensorOptions const& options = {}) {
  return {group, std::move(spec), shape, init::Zeros{}, options};
}

template <class T, class Spec, class Place>
ShardedTensor<T, Spec, Place> ones(Group<Place> const& group, Spec spec, Shape const& shape,
                                   TensorOptions const& options = {}) {
  return {group, std::move(spec), shape, init::Ones{}, options};
}

template <class T, class Spec, class Place>
ShardedTensor<T, Spec, Place> full(Group<Place> const& group, Spec spec, Shape const& shape,
                                   std::conditional_t<TrainingFloat<T>, float, T> value,
                                   TensorOptions const& options = {}) {
  return {group, std::move(spec), shape, detail::Constant<decltype(value)>{value}, options};
}

/// Uniform between 0 and 1.
template <class T, class Spec, class Place>
ShardedTensor<T, Spec, Place> rand(Group<Place> const& group, Spec spec, Shape const& shape,
                                   TensorOptions const& options = {}) {
  return {group, std::move(spec), shape, init::Uniform{}, options};
}

/// Standard normal.
template <class T, class Spec, class Place>
ShardedTensor<T, Spec, Place> randn(Group<Place> const& group, Spec spec, Shape const& shape,
                                    TensorOptions const& options = {}) {
  return {group, std::move(spec), shape, init::Normal{}, options};
}

}  // namespace shardlib
