// An engine that keeps its own single allocation, stream and communicator, as llm.c does. shardlib
// adds a sharded AdamW with clipping, and takes no device memory of its own.

#include <shardlib/comm/nccl.hpp>
#include <shardlib/device/cuda_loops.cuh>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/tensor/parameter_list.hpp>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

void check(int status) {
  if (status != 0)
    throw std::runtime_error{"a call to CUDA or NCCL failed. Is there a GPU for each rank?"};
}

/// The engine's one allocation, handed out from its start.
class Arena final : public sl::Allocator {
 public:
  explicit Arena(std::size_t bytes) : size_{bytes} { check(cudaMalloc(&memory_, bytes)); }
  ~Arena() override { cudaFree(memory_); }

  void* allocate(std::size_t bytes, sl::NativeStream /*stream*/) override {
    if (bytes > size_ - used_) throw sl::OutOfMemoryError("the arena is full. Make it larger.");
    return static_cast<char*>(memory_) + std::exchange(used_, used_ + (bytes + 255) / 256 * 256);
  }
  void deallocate(void* /*data*/, std::size_t /*bytes*/,
                  sl::NativeStream /*stream*/) noexcept override {}

 private:
  void* memory_ = nullptr;
  std::size_t size_;
  std::size_t used_ = 0;
};

/// The engine's maths: this rank's share of the mean gradient of (w - 1)^2 / 2.
struct Backward {
  float const* weights;
  float* gradients;
  float share;

  SHARDLIB_HOST_DEVICE void operator()(sl::Index i) const {
    gradients[i] = (weights[i] - 1) * share;
  }
};

void train(ncclComm_t& comm, cudaStream_t stream, std::shared_ptr<Arena> const& arena) {
  sl::Group<sl::Cuda> const world = sl::borrow_nccl(comm, {.stream = stream, .allocator = arena});
  std::size_t const slice = 4096;
  std::size_t const count = slice * world.size();
  std::size_t const first = slice * world.rank();
  std::span const all{static_cast<float*>(arena->allocate(2 * count * sizeof(float), stream)),
                      2 * count};
  check(cudaMemsetAsync(all.data(), 0, all.size_bytes(), stream));
  std::span const weights = all.first(count);
  std::span const gradients = all.last(count);

  sl::ParameterList<sl::Cuda> list{world};
  list.add("weights", {std::ssize(weights)}, &weights[first], &gradients[first],
           {.part = sl::Range{sl::Index(first), sl::Index(first + slice)}});
  sl::AdamW adamw{list, {.lr = 0.02, .weight_decay = 0}};

  for (int step = 0; step < 200; ++step) {
    sl::for_each(world.stream(), std::ssize(weights),
                 Backward{weights.data(), gradients.data(), 1 / float(world.size())});
    world.reduce_scatter(gradients, gradients.subspan(first, slice), {}, stream);
    sl::step(adamw, sl::Clip<sl::L2>{1.0}, stream);  // the host does not wait
    world.all_gather(weights.subspan(first, slice), weights, stream);
  }
  float last = 0;
  world.synchronize(stream);
  check(cudaMemcpy(&last, &weights.back(), sizeof(last), cudaMemcpyDeviceToHost));
  if (world.rank() == 0) std::printf("the last weight is %.1f\n", last);
}

/// Takes the number of GPUs. The processes and the broadcast stand in for the engine's MPI.
int main(int argc, char** argv) try {
  sl::launch(argc > 1 ? std::atoi(argv[1]) : 1, {.ranks_as = sl::RanksAs::processes},
             [](sl::Group<>& host) {
               ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
               check(cudaSetDevice(host.rank()));
               ncclUniqueId id{};
               if (host.rank() == 0) check(ncclGetUniqueId(&id));
               host.broadcast(std::span{id.internal}, 0);
               ncclComm_t comm = nullptr;
               cudaStream_t stream = nullptr;
               check(ncclCommInitRank(&comm, host.size(), id, host.rank()));
               check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
               train(comm, stream, std::make_shared<Arena>(64 << 20));
               check(cudaStreamDestroy(stream));
               check(ncclCommDestroy(comm));
             });
} catch (sl::Error const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
