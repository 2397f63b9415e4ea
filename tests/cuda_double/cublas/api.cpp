#include <cublas_v2.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda_double/cublas/gemm.hpp"
#include "cuda_double/engine/process.hpp"

using namespace cuda_double;

namespace {

struct Context {
  cudaStream_t stream = nullptr;
};

Handles<cublasHandle_t, Context>& contexts() {
  static auto* const handles = new Handles<cublasHandle_t, Context>;
  return *handles;
}

template <class Body>
cublasStatus_t cublas_call(cublasHandle_t handle, Body body) {
  Call const call;
  auto const context = contexts().find(handle);
  return context ? body(*call, *context) : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t refuse_call(cublasStatus_t status, char const* reason) {
  report(concat("cuBLAS: ", reason));
  return status;
}

bool has_supported_types(Gemm const& gemm, cublasComputeType_t compute) {
  cudaDataType const input = gemm.a.type;
  bool const is_float = input == CUDA_R_32F || input == CUDA_R_16BF || input == CUDA_R_16F;
  return is_float && gemm.b.type == input && (gemm.c.type == input || gemm.c.type == CUDA_R_32F) &&
         (compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_PEDANTIC ||
          (compute == CUBLAS_COMPUTE_32F_FAST_TF32 && input == CUDA_R_32F));
}

bool has_valid_shape(Matrices const& matrices) {
  return matrices.rows >= 0 && matrices.columns >= 0 &&
         matrices.leading >= std::max(1, matrices.stored_rows());
}

/// Whether `test` holds for the memory of every matrix that the product touches.
template <class Test>
bool all_ranges(Gemm const& gemm, Test test) {
  for (Matrices const& matrices : {gemm.a, gemm.b, gemm.c}) {
    for (int batch = 0; batch < gemm.batches && matrices.extent() != 0; ++batch) {
      if (!test(matrices.start(batch), matrices.extent())) return false;
    }
  }
  return true;
}

cublasStatus_t enqueue(Process& process, cudaStream_t handle, Gemm const& gemm) {
  Memory& memory = process.memory;
  auto const stream = process.find_stream(handle);
  if (!stream)
    return refuse_call(CUBLAS_STATUS_EXECUTION_FAILED, "the handle's stream is destroyed");
  if (!all_ranges(gemm, [&](auto data, auto bytes) { return memory.find(data, bytes); })) {
    return refuse_call(CUBLAS_STATUS_EXECUTION_FAILED, "a matrix is not within one allocation");
  }
  ++process.counters.launches;
  process.scheduler.enqueue_task(stream, [&memory, gemm] {
    auto const usable = [&](auto data, auto bytes) { return memory.access(data, bytes, "a GEMM"); };
    if (all_ranges(gemm, usable)) gemm.run();
  });
  return CUBLAS_STATUS_SUCCESS;
}

struct StatusText {
  cublasStatus_t status;
  char const* name;
  char const* text;
};

StatusText describe(cublasStatus_t status) {
  constexpr StatusText status_texts[] = {
      {CUBLAS_STATUS_SUCCESS, "CUBLAS_STATUS_SUCCESS", "success"},
      {CUBLAS_STATUS_NOT_INITIALIZED, "CUBLAS_STATUS_NOT_INITIALIZED", "not initialized"},
      {CUBLAS_STATUS_INVALID_VALUE, "CUBLAS_STATUS_INVALID_VALUE", "invalid value"},
      {CUBLAS_STATUS_EXECUTION_FAILED, "CUBLAS_STATUS_EXECUTION_FAILED", "execution failed"},
      {CUBLAS_STATUS_NOT_SUPPORTED, "CUBLAS_STATUS_NOT_SUPPORTED", "not supported"},
  };
  for (StatusText const& description : status_texts) {
    if (description.status == status) return description;
  }
  return {status, "unknown status", "unknown status"};
}

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  Call const call;
  if (handle == nullptr) return CUBLAS_STATUS_INVALID_VALUE;
  if (call->device_count <= 0) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = contexts().add(std::make_shared<Context>());
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return cublas_call(handle, [&](Process& process, Context&) {
    process.wait(process.scheduler.all_work(), "cublasDestroy");  // As cuBLAS does.
    contexts().remove(handle);
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return cublas_call(handle, [&](Process&, Context& context) {
    context.stream = stream;
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, std::size_t bytes) {
  return cublas_call(handle, [&](Process& process, Context&) {
    bool const aligned = reinterpret_cast<std::uintptr_t>(workspace) % 256 == 0;
    if (aligned && (bytes == 0 || process.memory.find(workspace, bytes) != nullptr)) {
      return CUBLAS_STATUS_SUCCESS;
    }
    return refuse_call(CUBLAS_STATUS_INVALID_VALUE,
                       "a workspace is device memory aligned to 256 bytes");
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t) {
  return cublas_call(handle, [](Process&, Context&) { return CUBLAS_STATUS_SUCCESS; });
}

char const* cublasGetStatusName(cublasStatus_t status) { return describe(status).name; }

char const* cublasGetStatusString(cublasStatus_t status) { return describe(status).text; }

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a,
                                          cublasOperation_t op_b, int m, int n, int k,
                                          void const* alpha, void const* a, cudaDataType a_type,
                                          int lda, long long stride_a, void const* b,
                                          cudaDataType b_type, int ldb, long long stride_b,
                                          void const* beta, void* c, cudaDataType c_type, int ldc,
                                          long long stride_c, int batches,
                                          cublasComputeType_t compute, cublasGemmAlgo_t) {
  return cublas_call(handle, [&](Process& process, Context const& context) {
    Gemm gemm{.a = {a, a_type, m, k, lda, op_a != CUBLAS_OP_N, stride_a},
              .b = {b, b_type, k, n, ldb, op_b != CUBLAS_OP_N, stride_b},
              .c = {c, c_type, m, n, ldc, false, stride_c},
              .alpha = 0,
              .beta = 0,
              .batches = batches,
              .is_tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32};
    if (batches < 0 || !std::ranges::all_of(std::array{gemm.a, gemm.b, gemm.c}, has_valid_shape)) {
      return refuse_call(CUBLAS_STATUS_INVALID_VALUE,
                         "a negative size, or a short leading dimension");
    }
    if (!has_supported_types(gemm, compute)) {
      return refuse_call(CUBLAS_STATUS_NOT_SUPPORTED, "no product has this combination of types");
    }
    for (void const* const scalar : {alpha, beta}) {
      if (scalar != nullptr && !process.memory.is_device_address(scalar)) continue;
      return refuse_call(CUBLAS_STATUS_INVALID_VALUE, "alpha and beta must be on the host");
    }
    if (m == 0 || n == 0 || batches == 0) return CUBLAS_STATUS_SUCCESS;
    gemm.alpha = *static_cast<float const*>(alpha);
    gemm.beta = *static_cast<float const*>(beta);
    return enqueue(process, context.stream, gemm);
  });
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, void const* alpha, void const* a,
                            cudaDataType a_type, int lda, void const* b, cudaDataType b_type,
                            int ldb, void const* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b,
                                    b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, compute, algorithm);
}
