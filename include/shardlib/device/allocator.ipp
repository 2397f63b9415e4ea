#pragma once

#include <shardlib/core/config.hpp>
#include <shardlib/device/allocator.hpp>

namespace shardlib::detail {

SHARDLIB_BODY Allocation allocate(std::shared_ptr<Allocator> const& allocator, std::size_t bytes,
                                  NativeStream stream) {
  if (bytes == 0) return nullptr;
  return {allocator->allocate(bytes, stream),
          [allocator, bytes, stream](void* data) { allocator->deallocate(data, bytes, stream); }};
}

}  // namespace shardlib::detail
