#pragma once

#include <shardlib/interop/c/groups.hpp>
#include <shardlib/interop/c/zeros.hpp>
#include <shardlib/interop/dlpack.hpp>
#include <shardlib/tensor/reshard.hpp>
#include <shardlib/tensor/spec.hpp>

#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace shardlib::detail::c {

/// A shard source of one box, whose dtype is a value.
template <>
struct Object<shardlib_tensor> {
  static constexpr std::string_view name = "shardlib_tensor";
  using Place = c::Place;

  Object(Group<Place> const& on, TensorInfo tensor, Shard const& own,
         std::shared_ptr<void const> owner)
      : group{on}, info{std::move(tensor)}, shard{own}, memory{std::move(owner)} {
    shard.tensor = &info;
    shard.part = {0, shard.box.numel()};
    shard.memory = Place::memory;
  }

  [[nodiscard]] Object& source() { return *this; }
  [[nodiscard]] std::span<Shard const> shards() const { return {&shard, 1}; }
  void begin_access(StreamRef<Place> /*stream*/) const {}
  void end_write(StreamRef<Place> /*stream*/) const {}

  Group<Place> group;
  TensorInfo info;
  Shard shard;
  std::shared_ptr<void const> memory;
  DLDevice device = dlpack_device<Place>();
};

inline std::string description_of(TensorInfo const& tensor, DType dtype) {
  return concat(quote(tensor.name), ' ', dtype, ' ', tensor.shape);
}

/// Checks the arguments that every call which makes a tensor has.
inline TensorInfo info_for(shardlib_tensor* tensor, char const* name, int ndim,
                           int64_t const* shape) {
  required(tensor, "tensor");
  return {required(name, "name"), shape_from(ndim, shape, "the shape")};
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_tensor_create(shardlib_group group, char const* name, int dtype, int ndim,
                           int64_t const* shape, int dim, shardlib_tensor* tensor) {
  constexpr std::string_view what = "the creation of a tensor";
  return with(group, [&](Group<Place> const& on) {
    TensorInfo info;
    Shard own;
    on.host().together(what, [&] {
      info = info_for(tensor, name, ndim, shape);
      own.dtype = dtype_named(dtype);
      own.box = Box::whole(info.shape);
      own.primary = dim != SHARDLIB_REPLICATED || on.rank() == 0;
      if (dim != SHARDLIB_REPLICATED) cut(own.box, dim, on.size(), on.rank());
    });
    on.host().agree(what, concat(description_of(info, own.dtype), " cut along ", dim));
    auto const storage = std::make_shared<Zeros const>(on, bytes_of(own.box.numel(), own.dtype),
                                                       Place::memory, info.name);
    own.data = storage->data();
    create(*tensor, on, info, own, storage);
  });
}

int shardlib_tensor_from_dlpack(shardlib_group group, char const* name, int ndim,
                                int64_t const* shape, int64_t const* offsets,
                                DLManagedTensor* local, shardlib_tensor* tensor) {
  constexpr std::string_view what = "the adoption of DLPack tensors";
  return with(group, [&](Group<Place> const& on) {
    TensorInfo info;
    Shard own;
    on.host().together(what, [&] {
      info = info_for(tensor, name, ndim, shape);
      AnyView const view =
          checked_view<Place>(required(local, "local")->dl_tensor, "the local box");
      own.box = {shape_from(ndim, offsets, "the offsets"), view.shape};
      own.data = view.data;
      own.dtype = view.dtype;
    });
    on.host().agree(what, description_of(info, own.dtype));
    std::vector<ShardMetadata> all;
    for (Box const& box : on.host().all_gather(what, own.box))
      all.push_back({box, static_cast<int>(all.size())});
    describe_tiling(info.name, info.shape, all);
    create(*tensor, on, info, own, take_over(on, {&local, 1}));
  });
}

int shardlib_tensor_to_dlpack(shardlib_tensor tensor, int64_t* offsets, DLManagedTensor** local) {
  return guarded([&] {
    auto const owner = object_of(tensor);
    Shard const& shard = owner->shard;
    required(local, "local");
    *local = lend({shard.data, shard.box.sizes, shard.dtype}, owner->device, owner);
    if (offsets != nullptr) std::ranges::copy(shard.box.offsets, offsets);
  });
}

int shardlib_tensor_reshard_into(shardlib_tensor from, shardlib_tensor to) {
  return with(from, [&](Object<shardlib_tensor> const& source) {
    auto const target = object_of(to);
    std::string const both = concat(description_of(source.info, source.shard.dtype), " into ",
                                    description_of(target->info, target->shard.dtype));
    source.group.host().agree("reshard", both);
    if (source.group != target->group || source.info.shape != target->info.shape ||
        source.shard.dtype != target->shard.dtype) {
      throw ShapeError("cannot reshard ", both, ". Give them one group, shape and dtype.");
    }
    if (from.id == to.id) return;
    CallStream const ordered{source.group, nullptr};
    move_pieces(source.group, {source.info.name, source.info.shape, source.shard.dtype},
                pieces_of(source.shards()), pieces_of(target->shards()), {});
  });
}

int shardlib_tensor_destroy(shardlib_tensor tensor) { return destroy(tensor); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
