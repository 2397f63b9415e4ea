#pragma once

#include <shardlib/interop/dlpack.hpp>

#include <vector>

#include "support/harness.hpp"

namespace test {

/// Another framework's float32 tensor in the placement's memory. It counts calls of its deleter.
struct ForeignTensor {
  ForeignTensor(Group const& group, std::vector<Index> extents, std::vector<float> const& values)
      : shape{std::move(extents)}, memory{upload(group, values)} {
    group.synchronize(group.stream());
    managed.dl_tensor = {memory.data(),
                         sl::detail::dlpack_device<Place>(),
                         static_cast<int>(shape.size()),
                         {kDLFloat, 32, 1},
                         shape.data(),
                         nullptr,
                         0};
    managed.manager_ctx = this;
    managed.deleter = [](DLManagedTensor* self) {
      ++static_cast<ForeignTensor*>(self->manager_ctx)->deletions;
    };
  }

  std::vector<Index> shape;
  sl::Buffer<float, Place> memory;
  DLManagedTensor managed{};
  int deletions = 0;
};

inline std::vector<float> values_of(Group const& group, DLTensor const& tensor) {
  return download(group, sl::view_of_dlpack<float, Place>(tensor));
}

}  // namespace test
