#pragma once

#include <nccl.h>

#include <cstddef>

namespace cuda_double {

/// Zero for a value that names no type.
[[nodiscard]] std::size_t size_of(ncclDataType_t type);
[[nodiscard]] char const* name_of(ncclDataType_t type);

[[nodiscard]] bool can_reduce(ncclDataType_t type, ncclRedOp_t op);

/// One hop of a ring: combines `next` into `partial`, rounding to the element type.
void reduce_hop(std::byte* partial, std::byte const* next, std::size_t count, ncclDataType_t type,
                ncclRedOp_t op);

}  // namespace cuda_double
