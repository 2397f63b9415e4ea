#pragma once

#include <shardlib/tensor/sharded_tensor.hpp>

#include <dlpack/dlpack.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

/// @file
/// Tensors to and from other frameworks, without copies. DLPack carries no stream: order the other
/// side's work against yours, as between any two streams.

struct DLManagedTensorVersioned;  // headers before 1.0 lack it

namespace shardlib {
namespace detail {

// Headers before 1.0 lack these.
inline constexpr std::uint64_t read_only_flag = 1;
inline constexpr std::uint64_t is_copied_flag = 2;

struct CallDeleter {
  template <class Managed>
  void operator()(Managed* tensor) const noexcept {
    if (tensor->deleter != nullptr) tensor->deleter(tensor);
  }
};

DLDataType dlpack_type(DType dtype);
DType dtype_from(DLDataType type, std::string_view what);

template <class Place>
DLDevice dlpack_device() {
  if constexpr (Place::memory == Memory::device) {
    return {kDLCUDA, Place::device()};
  } else {
    return {kDLCPU, 0};  // for pinned memory too, since PyTorch refuses kDLCUDAHost
  }
}

void require_device(DLDevice const& given, DLDevice const& wanted, std::string_view what);

/// From a caller's array of extents.
Shape shape_from(int ndim, Index const* extents, std::string_view what);
void require_row_major(Index const* strides, Shape const& shape, std::string_view what);

/// A tensor whose dtype is a value.
struct AnyView {
  void* data;
  Shape shape;
  DType dtype;
  bool is_const = false;
};

/// Checks that a placement's kernels can work on the tensor where it lies.
template <class Place>
AnyView checked_view(DLTensor const& tensor, std::string_view what) {
  require_device(tensor.device, dlpack_device<Place>(), what);
  AnyView view{nullptr, shape_from(tensor.ndim, tensor.shape, what),
               dtype_from(tensor.dtype, what)};
  require_row_major(tensor.strides, view.shape, what);
  if (view.shape.numel() == 0) return view;
  if (tensor.data == nullptr) throw UsageError(what, " has no data. Give it memory.");
  view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    throw UsageError(what, " starts in the middle of a ", view.dtype, ". Align it.");
  }
  Place::require_accessible(view.data, what);
  return view;
}

void require_dtype(std::string_view what, DType dtype, DType expected);

/// The result keeps `owner` until its deleter is called.
DLManagedTensor* lend(AnyView const& view, DLDevice device, std::shared_ptr<void const> owner);

/// Whether `lend` made it, of a view that is const.
bool is_read_only(DLManagedTensor const& tensor);

/// Takes over tensors. It gives them back once the group's stream, which may use them, has drained.
template <class Place>
std::shared_ptr<void const> take_over(Group<Place> const& group,
                                      std::span<DLManagedTensor* const> tensors) {
  struct Owner {
    Owner(Group<Place> const& on, std::span<DLManagedTensor* const> all)
        : group{on}, tensors{all.begin(), all.end()} {}
    ~Owner() {
      if constexpr (Place::memory == Memory::device)
        Place::on_device(device.device_id, [&] { group.synchronize(group.stream()); });
      std::ranges::for_each(tensors, CallDeleter{});
    }
    Group<Place> group;
    std::vector<DLManagedTensor*> tensors;
    DLDevice device = dlpack_device<Place>();
  };
  return std::make_shared<Owner const>(group, tensors);
}

}  // namespace detail

/// Calls a DLPack tensor's deleter, unless `release()` has passed that duty to a consumer.
using DLPackTensor = std::unique_ptr<DLManagedTensor, detail::CallDeleter>;

/// Lends a view in the memory of `Place`, for a GPU the current one. The result keeps `owner` until
/// its deleter is called, from any thread. Only `to_versioned_dlpack` can mark a const view as
/// such.
/// @throws UsageError if the view is not in that memory.
template <class Place = Cpu, class T>
[[nodiscard]] DLPackTensor to_dlpack(TensorView<T> const& view, std::shared_ptr<void const> owner) {
  if (view.size() > 0) Place::require_accessible(view.data(), "a view that is lent");
  detail::AnyView const erased{const_cast<std::remove_const_t<T>*>(view.data()), view.shape(),
                               dtype_of<T>, std::is_const_v<T>};
  return DLPackTensor{detail::lend(erased, detail::dlpack_device<Place>(), std::move(owner))};
}

/// Lends one of this rank's shards. It is not collective. The result and the tensor may go in
/// either order: see `ShardedTensor::share`.
template <class T, class Spec, class Storage, class Place>
[[nodiscard]] DLPackTensor to_dlpack(ShardedTensor<T, Spec, Storage, Place> const& tensor,
                                     std::size_t shard = 0) {
  if (shard >= tensor.local_shards().size()) {
    throw UsageError("this rank has no shard ", shard, " of ", detail::quote(tensor.name()),
                     ". It holds ", tensor.local_shards().size(), '.');
  }
  return shardlib::to_dlpack<Storage>(tensor.local_shards()[shard].view, tensor.share());
}

/// Wraps a tensor in DLPack 1's struct, of the capsule `dltensor_versioned`. The consumer calls the
/// result's deleter. It needs a dlpack.h of 1.0 or later.
/// @throws UsageError if `tensor` is null.
template <class Versioned = DLManagedTensorVersioned>
[[nodiscard]] Versioned* to_versioned_dlpack(DLPackTensor tensor) {
  if (!tensor) throw UsageError("to_versioned_dlpack got a null tensor. Give it one.");
  auto* const wrapper = new Versioned{};
  wrapper->version = {1, 0};
  wrapper->flags = detail::is_read_only(*tensor) ? detail::read_only_flag : 0;
  wrapper->dl_tensor = tensor->dl_tensor;
  wrapper->manager_ctx = tensor.release();
  wrapper->deleter = [](Versioned* self) {
    detail::CallDeleter{}(static_cast<DLManagedTensor*>(self->manager_ctx));
    delete self;
  };
  return wrapper;
}

/// Takes over a `DLManagedTensorVersioned`, in the form that `from_dlpack` and the C interface
/// take.
/// @throws UsageError for a read-only tensor or a copy, which stays the caller's, and for another
/// major version, whose deleter is called as DLPack demands.
template <class Versioned>
[[nodiscard]] DLPackTensor from_versioned_dlpack(Versioned* tensor) {
  if (tensor == nullptr) throw UsageError("from_versioned_dlpack got a null tensor. Give it one.");
  if (auto const version = tensor->version; version.major != 1) {
    detail::CallDeleter{}(tensor);
    throw UsageError("a tensor is of DLPack ", version.major, '.', version.minor,
                     ". Ask its producer for version 1.");
  }
  if ((tensor->flags & detail::is_copied_flag) != 0) {
    throw UsageError(
        "a DLPack tensor is a copy that its producer made, so updates would never reach the "
        "original. Export it with copy=False.");
  }
  if ((tensor->flags & detail::read_only_flag) != 0) {
    throw UsageError("a DLPack tensor is read-only, but shardlib may write to it. Give it a copy.");
  }
  auto const give_back = [](DLManagedTensor* self) {
    detail::CallDeleter{}(static_cast<Versioned*>(self->manager_ctx));
    delete self;
  };
  return DLPackTensor{new DLManagedTensor{tensor->dl_tensor, tensor, give_back}};
}

/// Borrows a tensor for a collective, a `ParameterList` or a checkpoint. It stays the caller's, and
/// must outlive the view.
/// @throws UsageError for another dtype or device, or strides that are not row-major.
template <Element T, class Place = Cpu>
[[nodiscard]] TensorView<T> view_of_dlpack(DLTensor const& tensor) {
  constexpr std::string_view what = "a DLPack tensor";
  detail::AnyView const view = detail::checked_view<Place>(tensor, what);
  detail::require_dtype(what, view.dtype, dtype_of<T>);
  return {static_cast<T*>(view.data), view.shape};
}

/// Collective. A sharded tensor over DLPack tensors, one for each of this rank's boxes. It takes
/// them over, and calls their deleters when it and all that it has lent have gone. An error on any
/// rank is thrown on all, and leaves them the caller's.
template <Element T, class Spec, class Place>
[[nodiscard]] ShardedTensor<T, Spec, Place> from_dlpack(Group<Place> const& group, Spec spec,
                                                        Shape const& shape,
                                                        std::vector<DLManagedTensor*> const& shards,
                                                        TensorOptions const& options = {}) {
  std::vector<std::span<T>> arrays;
  group.host().together("the adoption of DLPack tensors", [&] {
    std::vector<Box> const boxes = spec.boxes(shape, group.rank(), group.size());
    for (DLManagedTensor const* const shard : shards) {
      std::size_t const i = arrays.size();
      std::string const what = detail::concat("shard ", i, " of ", detail::quote(options.name));
      if (shard == nullptr || std::ranges::count(shards, shard) > 1) {
        throw UsageError(what, " is null or given twice. Give each box its own DLPack tensor.");
      }
      TensorView<T> const view = view_of_dlpack<T, Place>(shard->dl_tensor);
      if (i < boxes.size() && view.shape() != boxes[i].sizes) {
        throw ShapeError(what, " has the shape ", view.shape(), ", but its box is ", boxes[i],
                         ". Make them match.");
      }
      arrays.push_back(view.span());
    }
  });
  auto tensor =
      ShardedTensor<T, Spec, Place>::adopt(group, std::move(spec), shape, arrays, options);
  tensor.keep_alive(detail::take_over(group, std::span{shards}));
  return tensor;
}

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/interop/dlpack.ipp>
#endif
