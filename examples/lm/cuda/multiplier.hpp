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

  /// cuBLAS's fastest kernels also need lengths of whole 16 bytes. So a product with a padded
  /// matrix leaves the odd end of that one's rows to a second, small product.
  void multiply(Product const& p, void const* a, void const* b, void* c) const {
    Operands const whole{a, b, c, p.rows, p.columns, p.depth};
    if (p.c_padding == 0 && p.a_padding == 0) return queue(p, whole, 0);
    auto const cut = p.c_padding > 0     ? &Operands::columns
                     : p.a_is_transposed ? &Operands::rows
                                         : &Operands::depth;
    // A sum in two parts would round a narrow output twice.
    if (cut == &Operands::depth && p.output != sl::DType::float32) return queue(p, whole, 0);
    Operands head = whole;
    Operands rest = whole;
    Index const length = head.*cut -= whole.*cut % 8;
    rest.*cut -= length;
    if (length == 0 || rest.*cut == 0) return queue(p, whole, 0);

    using sl::detail::advance;
    Pitches const pitch{p};
    if (cut == &Operands::columns) {
      rest.b = advance(b, length * (p.b_is_transposed ? pitch.b : 1), p.input);
      rest.c = advance(c, length, p.output);
    } else {
      rest.a = advance(a, length, p.input);
      if (cut == &Operands::rows) rest.c = advance(c, length * pitch.c, p.output);
      if (cut == &Operands::depth)
        rest.b = advance(b, length * (p.b_is_transposed ? 1 : pitch.b), p.input);
    }
    queue(p, head, 0);
    queue(p, rest, cut == &Operands::depth ? 1 : 0);
  }

 private:
  /// All or a part of a product.
  struct Operands {
    void const* a;
    void const* b;
    void* c;
    Index rows;
    Index columns;
    Index depth;
  };

  /// The elements from one stored row to the next.
  struct Pitches {
    explicit Pitches(Product const& p)
        : a{(p.a_is_transposed ? p.rows : p.depth) + p.a_padding},
          b{p.b_is_transposed ? p.depth : p.columns},
          c{p.columns + p.c_padding} {}
    Index a;
    Index b;
    Index c;
  };

  /// c = a b + kept c. cuBLAS is column-major, so it is asked for the transpose, which is b' a'.
  void queue(Product const& p, Operands const& part, float kept) const {
    float const one = 1;
    Pitches const pitch{p};
    Index const a_size = pitch.a * (p.a_is_transposed ? p.depth : p.rows);
    bool const rounds = p.may_round && p.input == sl::DType::float32;
    // clang-format off
    check(cublasGemmStridedBatchedEx(
              handle_.get(), operation(p.b_is_transposed), operation(p.a_is_transposed),
              narrow(part.columns), narrow(part.rows), narrow(part.depth), &one,
              part.b, type(p.input), narrow(pitch.b), p.depth * p.columns,
              part.a, type(p.input), narrow(pitch.a), a_size, &kept,
              part.c, type(p.output), narrow(pitch.c), p.rows * pitch.c, narrow(p.count),
              rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
          "a matrix product");
    // clang-format on
  }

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
