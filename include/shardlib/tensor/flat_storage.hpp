#pragma once

#include <shardlib/tensor/sharded_tensor.hpp>

#include <memory>
#include <string>
#include <utility>

namespace shardlib::detail {

/// The host memory that a placement's kernels can reach.
template <class Place>
constexpr Memory host_memory_of = Place::memory == Memory::device ? Memory::pinned : Place::memory;

/// This rank's zeroed run of a 1-D sharded tensor whose dtype and memory are run-time values. Its
/// users then compile once for each placement, and not for each precision.
template <class Place>
class FlatStorage {
 public:
  FlatStorage() = default;

  /// Collective. Every rank holds `count` elements. `memory` is the placement's, or its host's.
  static FlatStorage equal(Group<Place> const& group, Index count, DType dtype, Memory memory,
                           TensorOptions const& options) {
    return {group, ChunkSpec{}, {bytes(count, dtype) * group.size()}, memory, options};
  }

  /// Collective. Ranks may differ in `count`.
  static FlatStorage uneven(Group<Place> const& group, Index count, DType dtype, Memory memory,
                            std::string const& name) {
    LengthsSpec const spec{group.host().all_gather(name, bytes(count, dtype))};
    if (memory == Place::memory) {
      state_of(group).transport->require_memory(name, bytes_of(count, dtype));
    }
    return {group, spec, spec.shape(), memory, {.name = name}};
  }

  [[nodiscard]] void* data() const { return data_; }

 private:
  template <class Spec>
  FlatStorage(Group<Place> const& group, Spec const& spec, Shape const& shape,
              [[maybe_unused]] Memory memory, TensorOptions const& options) {
    if constexpr (Place::memory == Memory::device) {
      if (memory == Memory::pinned) {
        own<typename Place::Host>(group, spec, shape, options);
        return;
      }
    }
    own<Place>(group, spec, shape, options);
  }

  template <class Storage, class Spec>
  void own(Group<Place> const& group, Spec const& spec, Shape const& shape,
           TensorOptions const& options) {
    using Tensor = ShardedTensor<std::byte, Spec, Storage, Place>;
    auto const free = [](Tensor const* tensor) {
      if constexpr (!std::is_same_v<Storage, Place>) {  // pinned memory is freed at once
        ignoring_errors([&] { tensor->group().synchronize(tensor->group().stream()); });
      }
      delete tensor;
    };
    std::shared_ptr<Tensor const> const tensor{
        new Tensor{group, spec, shape, init::Zeros{}, options}, free};
    data_ = tensor->local_shards().front().view.data();
    tensor_ = tensor;
  }

  static Index bytes(Index count, DType dtype) {
    return static_cast<Index>(bytes_of(count, dtype));
  }

  std::shared_ptr<void const> tensor_;
  void* data_ = nullptr;
};

}  // namespace shardlib::detail
