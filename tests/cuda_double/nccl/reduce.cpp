#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cuda_double/nccl/reduce.hpp"

namespace cuda_double {
namespace {

template <class T>
T combine(T left, T right, ncclRedOp_t op) {
  if constexpr (std::is_integral_v<T>) {
    using Wrapping = std::make_unsigned_t<T>;
    if (op == ncclSum) return static_cast<T>(Wrapping(left) + Wrapping(right));
    return (left < right) == (op == ncclMin) ? left : right;
  } else if constexpr (std::is_floating_point_v<T>) {
    if (op == ncclSum) return left + right;
    // These drop a NaN, as the GPU's instructions do.
    return op == ncclMin ? std::fmin(left, right) : std::fmax(left, right);
  } else {
    return T{combine(static_cast<float>(left), static_cast<float>(right), op)};
  }
}

template <class T>
void hop(std::byte* partial, std::byte const* next, std::size_t count, ncclRedOp_t op) {
  auto* const left = reinterpret_cast<T*>(partial);
  auto const* const right = reinterpret_cast<T const*>(next);
  for (std::size_t i = 0; i < count; ++i) left[i] = combine(left[i], right[i], op);
}

struct Traits {
  char const* name = "an unknown type";
  std::size_t size = 0;
  decltype(&hop<float>) reduce = nullptr;
};

template <class T>
Traits reducible(char const* name) {
  return {name, sizeof(T), hop<T>};
}

Traits traits_of(ncclDataType_t type) {
  // clang-format off
  switch (type) {
    case ncclInt8:       return reducible<std::int8_t>("int8");
    case ncclUint8:      return reducible<std::uint8_t>("uint8");
    case ncclInt32:      return reducible<std::int32_t>("int32");
    case ncclUint32:     return reducible<std::uint32_t>("uint32");
    case ncclInt64:      return reducible<std::int64_t>("int64");
    case ncclUint64:     return reducible<std::uint64_t>("uint64");
    case ncclFloat16:    return reducible<__half>("float16");
    case ncclBfloat16:   return reducible<__nv_bfloat16>("bfloat16");
    case ncclFloat32:    return reducible<float>("float32");
    case ncclFloat64:    return reducible<double>("float64");
    case ncclFloat8e4m3: return {"float8e4m3", 1};
    case ncclFloat8e5m2: return {"float8e5m2", 1};
    default:             return {};
  }
  // clang-format on
}

}  // namespace

std::size_t size_of(ncclDataType_t type) { return traits_of(type).size; }

char const* name_of(ncclDataType_t type) { return traits_of(type).name; }

bool can_reduce(ncclDataType_t type, ncclRedOp_t op) {
  return traits_of(type).reduce != nullptr && (op == ncclSum || op == ncclMax || op == ncclMin);
}

void reduce_hop(std::byte* partial, std::byte const* next, std::size_t count, ncclDataType_t type,
                ncclRedOp_t op) {
  traits_of(type).reduce(partial, next, count, op);
}

}  // namespace cuda_double
