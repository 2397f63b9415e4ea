#include <cublas_v2.h>

#include "cuda_double/self_test/harness.hpp"

namespace cuda_double::test {
namespace {

// No size is a multiple of a tile, and every matrix has padding.
constexpr int m = 11;
constexpr int n = 6;
constexpr int k = 7;
constexpr int leading = 13;
constexpr int stride = leading * leading;
constexpr int batches = 2;

/// Small whole numbers, so that every type holds them and their products exactly.
template <class T>
std::vector<T> matrices(int seed) {
  std::vector<T> values(stride * batches);
  for (int i = 0; i < stride * batches; ++i) values[i] = T{static_cast<float>(i * seed % 7 - 3)};
  return values;
}

float at(std::vector<float> const& values, cublasOperation_t op, int batch, int row, int column) {
  if (op == CUBLAS_OP_T) std::swap(row, column);
  return values[batch * stride + column * leading + row];
}

std::vector<float> by_plain_loops(cublasOperation_t op_a, cublasOperation_t op_b) {
  auto const a = matrices<float>(2);
  auto const b = matrices<float>(3);
  auto c = matrices<float>(5);
  for (int index = 0; index < stride * batches; ++index) {
    int const batch = index / stride;
    int const row = index % leading;
    int const column = index % stride / leading;
    if (row >= m || column >= n) continue;
    c[index] = -c[index];
    for (int i = 0; i < k; ++i) {
      c[index] += 2 * at(a, op_a, batch, row, i) * at(b, op_b, batch, i, column);
    }
  }
  return c;
}

template <class In, class Out>
void check_products(cublasHandle_t handle, cudaStream_t stream, cudaDataType in, cudaDataType out) {
  for (cublasOperation_t const op_a : {CUBLAS_OP_N, CUBLAS_OP_T}) {
    for (cublasOperation_t const op_b : {CUBLAS_OP_N, CUBLAS_OP_T}) {
      Out* const c = upload(matrices<Out>(5));
      float scalars[] = {2, -1};
      CHECK(cublasGemmStridedBatchedEx(
                handle, op_a, op_b, m, n, k, &scalars[0], upload(matrices<In>(2)), in, leading,
                stride, upload(matrices<In>(3)), in, leading, stride, &scalars[1], c, out, leading,
                stride, batches, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT) == CUBLAS_STATUS_SUCCESS);
      scalars[0] = scalars[1] = 0;  // They were read at the call.
      auto const result = download(c, stride * batches, stream);
      CHECK(std::vector<float>(result.begin(), result.end()) == by_plain_loops(op_a, op_b));
    }
  }
}

TEST_CASE("matrix products agree with plain loops") {
  isolated([] {
    cublasHandle_t handle = nullptr;
    cudaStream_t stream = new_stream();
    CHECK(cublasCreate(&handle) == CUBLAS_STATUS_SUCCESS);
    CHECK(cublasSetStream(handle, stream) == CUBLAS_STATUS_SUCCESS);
    check_products<float, float>(handle, stream, CUDA_R_32F, CUDA_R_32F);
    check_products<__nv_bfloat16, __nv_bfloat16>(handle, stream, CUDA_R_16BF, CUDA_R_16BF);
    check_products<__nv_bfloat16, float>(handle, stream, CUDA_R_16BF, CUDA_R_32F);
    check_products<__half, __half>(handle, stream, CUDA_R_16F, CUDA_R_16F);
    CHECK(cublasDestroy(handle) == CUBLAS_STATUS_SUCCESS);
  });
}

TEST_CASE("a zero beta ignores C, and bad products are refused") {
  isolated([] {
    cublasHandle_t handle = nullptr;
    CHECK(cublasCreate(&handle) == CUBLAS_STATUS_SUCCESS);
    auto* const a = upload<float>({1, 2, 3, 4});
    auto* const c = allocate<float>(4);
    auto const square = [&](int lda, cudaDataType b_type, cudaDataType c_type) {
      float const one = 1;
      float const zero = 0;
      return cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 2, 2, 2, &one, a, CUDA_R_32F, lda, a,
                          b_type, 2, &zero, c, c_type, 2, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    };
    CHECK(square(2, CUDA_R_32F, CUDA_R_32F) == CUBLAS_STATUS_SUCCESS);
    CHECK(download(c, 4, nullptr) == std::vector<float>{7, 10, 15, 22});
    CHECK(square(1, CUDA_R_32F, CUDA_R_32F) == CUBLAS_STATUS_INVALID_VALUE);
    CHECK(square(3, CUDA_R_32F, CUDA_R_32F) == CUBLAS_STATUS_EXECUTION_FAILED);
    CHECK(square(2, CUDA_R_16BF, CUDA_R_32F) == CUBLAS_STATUS_NOT_SUPPORTED);
    CHECK(square(2, CUDA_R_32F, CUDA_R_16BF) == CUBLAS_STATUS_NOT_SUPPORTED);
  });
}

}  // namespace
}  // namespace cuda_double::test
