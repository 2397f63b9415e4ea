#pragma once

#include <shardlib/interop/dlpack.hpp>

namespace shardlib::detail {

SHARDLIB_BODY DLDataType dlpack_type(DType dtype) {
  constexpr std::uint8_t bool_code = 6;  // kDLBool, which headers before 0.8 lack
  std::string_view const name = to_string(dtype);
  std::uint8_t code = kDLFloat;
  if (name.starts_with("int")) code = kDLInt;
  if (name.starts_with("uint")) code = kDLUInt;
  if (dtype == DType::bfloat16) code = kDLBfloat;
  if (dtype == DType::boolean) code = bool_code;
  return {code, static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

SHARDLIB_BODY DType dtype_from(DLDataType type, std::string_view what) {
  for (std::size_t i = 0; i < dtype_names.size(); ++i) {
    DLDataType const known = dlpack_type(static_cast<DType>(i));
    if (type.code == known.code && type.bits == known.bits && type.lanes == 1)
      return static_cast<DType>(i);
  }
  throw UsageError(what, " has the DLPack type code ", type.code, " with ", type.bits, " bits and ",
                   type.lanes, " lanes. Convert it to one of ", join(dtype_names), '.');
}

SHARDLIB_BODY void require_device(DLDevice const& given, DLDevice const& wanted,
                                  std::string_view what) {
  auto const type = bit_cast<std::int32_t>(given.device_type);  // perhaps newer than our header
  if (wanted.device_type != kDLCUDA) {
    if (type == kDLCPU || type == kDLCUDAHost) return;
    throw UsageError(what, " is on DLPack device type ", type, ". Move it to the CPU.");
  }
  if (type == kDLCUDAManaged || (type == kDLCUDA && given.device_id == wanted.device_id)) return;
  throw UsageError(what, " is on DLPack device type ", type, ", number ", given.device_id,
                   ". Move it to CUDA device ", wanted.device_id, '.');
}

SHARDLIB_BODY Shape shape_from(int ndim, Index const* extents, std::string_view what) {
  if (Shape::origin(ndim).ndim() > 0 && extents == nullptr) {
    throw UsageError(what, " has ", ndim, " dimensions, but its extents are null. Give them.");
  }
  Shape const shape{std::span{extents, static_cast<std::size_t>(ndim)}};
  static_cast<void>(shape.numel());
  return shape;
}

SHARDLIB_BODY void require_row_major(Index const* strides, Shape const& shape,
                                     std::string_view what) {
  if (strides == nullptr || shape.numel() == 0) return;
  Index expected = 1;
  for (int dim = shape.ndim() - 1; dim >= 0; expected *= shape[dim--]) {
    if (shape[dim] == 1 || strides[dim] == expected) continue;
    throw UsageError(what, " of shape ", shape, " has the strides [",
                     join(std::span{strides, static_cast<std::size_t>(shape.ndim())}),
                     "], so it is not contiguous and row-major. Make it so first.");
  }
}

SHARDLIB_BODY void require_dtype(std::string_view what, DType dtype, DType expected) {
  if (dtype != expected)
    throw UsageError(what, " holds ", dtype, ". Convert it to ", expected, '.');
}

/// The deleter of a loan tells it from others' tensors.
struct DLPackLoan {
  static void end(DLManagedTensor* self) { delete static_cast<DLPackLoan*>(self->manager_ctx); }

  DLManagedTensor managed{};
  Index shape[Shape::max_dimensions]{};
  Index strides[Shape::max_dimensions]{};
  std::shared_ptr<void const> owner;
  bool is_const;
};

SHARDLIB_BODY bool is_read_only(DLManagedTensor const& tensor) {
  return tensor.deleter == DLPackLoan::end &&
         static_cast<DLPackLoan const*>(tensor.manager_ctx)->is_const;
}

SHARDLIB_BODY DLManagedTensor* lend(AnyView const& view, DLDevice device,
                                    std::shared_ptr<void const> owner) {
  auto* const loan = new DLPackLoan{.owner = std::move(owner), .is_const = view.is_const};
  Index stride = 1;
  for (int dim = view.shape.ndim() - 1; dim >= 0; --dim) {
    loan->shape[dim] = view.shape[dim];
    loan->strides[dim] = stride;
    if (view.shape.numel() > 0) stride *= view.shape[dim];
  }
  void* const data = view.shape.numel() > 0 ? view.data : nullptr;  // as DLPack asks
  loan->managed = {
      {data, device, view.shape.ndim(), dlpack_type(view.dtype), loan->shape, loan->strides, 0},
      loan,
      DLPackLoan::end};
  return &loan->managed;
}

}  // namespace shardlib::detail
