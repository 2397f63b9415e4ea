// What the double's own tests share. Each test runs in forked processes, so it starts with a fresh
// double and may crash.
#pragma once

#include <doctest/doctest.h>

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "cuda_double/control.hpp"

namespace cuda_double::test {

/// Runs `body` in a new process, and returns its status as `waitpid` gives it.
int status_of(std::function<void()> const& body);

/// Runs `body` in a new process, and checks that it passes.
void isolated(std::function<void()> const& body);

struct Rank {
  int rank;
  int ranks;
  ncclUniqueId id;

  /// Joins a blocking communicator on this rank's own device.
  [[nodiscard]] ncclComm_t connect() const;
};

/// Runs `body` in one new process for each rank, and checks that they all pass.
void on_ranks(int ranks, std::function<void(Rank const&)> const& body);

/// Polls until the communicator's call is no longer in progress.
ncclResult_t settle(ncclComm_t comm);
ncclResult_t async_error(ncclComm_t comm);
bool last_error_has(std::string const& text);

inline void ok(cudaError_t error) { CHECK(error == cudaSuccess); }
inline void ok(ncclResult_t result) { CHECK(result == ncclSuccess); }

cudaStream_t new_stream();
void order(cudaStream_t first, cudaStream_t second);

template <class T>
T* allocate(std::size_t count) {
  T* data = nullptr;
  ok(cudaMalloc(&data, count * sizeof(T)));
  return data;
}

template <class T>
T* upload(std::vector<T> const& values) {
  T* const data = allocate<T>(values.size());
  ok(cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  ok(cudaStreamSynchronize(nullptr));
  return data;
}

template <class T>
std::vector<T> download(T const* data, std::size_t count, cudaStream_t stream) {
  std::vector<T> values(count);
  ok(cudaMemcpyAsync(values.data(), data, count * sizeof(T), cudaMemcpyDefault, stream));
  ok(cudaStreamSynchronize(stream));
  return values;
}

}  // namespace cuda_double::test
