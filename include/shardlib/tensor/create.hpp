#pragma once

#include <shardlib/tensor/sharded_tensor.hpp>

#include <type_traits>
#include <utility>

/// @file
/// Ways to make a sharded tensor. Each is collective, and returns when the values are ready for any
/// stream. `Storage` is the group's placement unless it is given, as in `zeros<float, Pinned>`.

namespace shardlib {
namespace detail {

/// Unlike `init::Full`, it keeps every bit of a 64-bit integer.
template <class T>
struct Constant {
  T value;
  SHARDLIB_HOST_DEVICE T operator()(RandomKey /*key*/, Index /*i*/) const { return value; }
};

template <class T>
constexpr bool check_floating() {
  static_assert(TrainingFloat<T> || std::is_floating_point_v<T>,
                "shardlib: rand and randn need a floating dtype; give `create` your own init op");
  return true;
}

}  // namespace detail

/// Collective. Makes a tensor from any init op. `empty`, `zeros`, `ones`, `full`, `rand` and
/// `randn` are this one under PyTorch's names.
template <class T, class Storage = void, class Spec, class Place, class Init>
auto create(Group<Place> const& group, Spec spec, Shape const& shape, Init const& init,
            TensorOptions const& options = {}) {
  // Not std::conditional_t, whose spelling nvcc would carry into the user's own types.
  if constexpr (std::is_void_v<Storage>) {
    return ShardedTensor<T, Spec, Place, Place>{group, std::move(spec), shape, init, options};
  } else {
    return ShardedTensor<T, Spec, Storage, Place>{group, std::move(spec), shape, init, options};
  }
}

/// Collective. `create` with the memory left uninitialised.
template <class T, class Storage = void, class Spec, class Place>
auto empty(Group<Place> const& group, Spec spec, Shape const& shape,
           TensorOptions const& options = {}) {
  return create<T, Storage>(group, std::move(spec), shape, init::Empty{}, options);
}

/// Collective. `create` with `init::Zeros`.
template <class T, class Storage = void, class Spec, class Place>
auto zeros(Group<Place> const& group, Spec spec, Shape const& shape,
           TensorOptions const& options = {}) {
  return create<T, Storage>(group, std::move(spec), shape, init::Zeros{}, options);
}

/// Collective. `create` with `init::Ones`.
template <class T, class Storage = void, class Spec, class Place>
auto ones(Group<Place> const& group, Spec spec, Shape const& shape,
          TensorOptions const& options = {}) {
  return create<T, Storage>(group, std::move(spec), shape, init::Ones{}, options);
}

/// Collective. `create` with `value` in every element. A 64-bit integer keeps all its bits.
template <class T, class Storage = void, class Spec, class Place>
auto full(Group<Place> const& group, Spec spec, Shape const& shape,
          std::conditional_t<TrainingFloat<T>, float, T> value, TensorOptions const& options = {}) {
  return create<T, Storage>(group, std::move(spec), shape, detail::Constant<decltype(value)>{value},
                            options);
}

/// Collective. Draws uniform values between 0 and 1, keyed by the options' seed and name.
template <class T, class Storage = void, class Spec, class Place>
auto rand(Group<Place> const& group, Spec spec, Shape const& shape,
          TensorOptions const& options = {}) {
  static_assert(detail::check_floating<T>());
  return create<T, Storage>(group, std::move(spec), shape, init::Uniform{}, options);
}

/// Collective. Draws standard normal values, keyed by the options' seed and name.
template <class T, class Storage = void, class Spec, class Place>
auto randn(Group<Place> const& group, Spec spec, Shape const& shape,
           TensorOptions const& options = {}) {
  static_assert(detail::check_floating<T>());
  return create<T, Storage>(group, std::move(spec), shape, init::Normal{}, options);
}

/// Collective. Makes a tensor of the shards that each rank already has, whose memory must outlive
/// the tensor. A rank may have none. A fault on one rank is thrown on all.
template <class T, class Storage = void, class Place>
auto from_local_shards(Group<Place> const& group, Shape const& shape,
                       std::vector<LocalShard<T>> const& shards,
                       TensorOptions const& options = {}) {
  constexpr std::string_view what = "the local shards of a tensor";
  std::vector<Box> boxes;
  std::vector<std::span<T>> arrays;
  group.host().together(what, [&] {
    for (LocalShard<T> const& shard : shards) {
      if (shard.view.shape() != shard.box.sizes) {
        throw ShapeError("a local shard of ", detail::quote(options.name), " has the shape ",
                         shard.view.shape(), ", but its box is ", shard.box, ". Make them match.");
      }
      boxes.push_back(shard.box);
      arrays.push_back(shard.view.span());
    }
  });
  std::vector<ShardMetadata> all;
  int rank = 0;
  for (auto const& theirs : group.host().all_gather_lists(what, boxes)) {
    for (Box const& box : theirs) all.push_back({box, rank});
    ++rank;
  }
  if (all.empty()) {
    throw ShapeError("no rank has a shard of ", detail::quote(options.name),
                     ". Give at least one.");
  }
  EnumerableSpec spec{all};
  return decltype(empty<T, Storage>(group, spec, shape))::adopt(group, std::move(spec), shape,
                                                                arrays, options);
}

}  // namespace shardlib
