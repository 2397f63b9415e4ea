#pragma once

#include <shardlib/device/buffer.hpp>
#include <shardlib/device/cuda.hpp>

#include <cublas_v2.h>

#include <limits>
#include <memory>
#include <utility>

#include "lm/engine/device.hpp"

namespace lm::gpu {

/// Matrix products through cuBLAS, on one stream.
class Multiplier {
 public:
  /// With a workspace of its own, cuBLAS allocates nothing and repeats its bits.
  static constexpr Index workspace_bytes = Index{32} << 20;

  Multiplier(sl::Cuda::StreamRef stream, std::shared_ptr<sl::Allocator> const& allocator)
      : workspace_{workspace_bytes, stream, allocator} {
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle), "cublasCreate");
    handle_.reset(handle);
    check(cublasSetStream(handle, stream.get()), "cublasSetStream");
    check(cublasSetWorkspace(handle, workspace_.data(), workspace_.bytes()), "cublasSetWorkspace");
    check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
          "cublasSetMathMode");
  }

  /// cuBLAS is column-major, so it is asked for the transpose of c, which is b' a'.
  void multiply(Product const& p, void const* a, void const* b, void* c) const {
    float const one = 1;
    float const zero = 0;
    int const rows = narrow(p.rows);
    int const columns = narrow(p.columns);
    int const depth = narrow(p.depth);
    // clang-format off
    check(cublasGemmStridedBatchedEx(
              handle_.get(), operation(p.b_is_transposed), operation(p.a_is_transposed),
              columns, rows, depth, &one,
              b, type(p.input), p.b_is_transposed ? depth : columns, p.depth * p.columns,
              a, type(p.input), p.a_is_transposed ? rows : depth, p.rows * p.depth, &zero,
              c, type(p.output), columns, p.rows * p.columns,
              narrow(p.count), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
          "a matrix product");
    // clang-format on
  }

 private:
  struct Destroy {
    void operator()(cublasHandle_t handle) const { cublasDestroy(handle); }
  };

  static void check(cublasStatus_t status, char const* call) {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    throw sl::DeviceError(call, " failed in cuBLAS: ", cublasGetStatusString(status),
                          ". Check the GPU's free memory, and that it supports --param-dtype.");
  }

  static int narrow(Index size) {
    if (size <= std::numeric_limits<int>::max()) return static_cast<int>(size);
    throw sl::ShapeError("the size ", size, " is too large for cuBLAS. Lower --micro-batch.");
  }

  static cublasOperation_t operation(bool is_transposed) {
    return is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  }

  static cudaDataType type(sl::DType dtype) {
    if (dtype == sl::DType::float32) return CUDA_R_32F;
    return dtype == sl::DType::bfloat16 ? CUDA_R_16BF : CUDA_R_16F;
  }

  sl::Buffer<std::byte, sl::Cuda> workspace_;
  std::unique_ptr<cublasContext, Destroy> handle_;
};

}  // namespace lm::gpu
