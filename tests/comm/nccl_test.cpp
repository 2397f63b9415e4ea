#include <shardlib/comm/nccl.hpp>
#include <shardlib/interop/dlpack.hpp>
#include <shardlib/tensor/create.hpp>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <thrust/fill.h>

#include <vector>

#include "support/harness.hpp"
#include "with_thrust.hpp"

// What only the Cuda placement has. It runs on the double and on a real GPU.

namespace {

using test::Group;

class CountingAllocator final : public sl::Allocator {
 public:
  void* allocate(std::size_t bytes, sl::NativeStream stream) override {
    live += bytes;
    return pool_->allocate(bytes, stream);
  }
  void deallocate(void* data, std::size_t bytes, sl::NativeStream stream) noexcept override {
    live -= bytes;
    pool_->deallocate(data, bytes, stream);
  }

  std::size_t live = 0;

 private:
  std::shared_ptr<sl::Allocator> pool_ = sl::Cuda::default_allocator();
};

}  // namespace

TEST_CASE("a group borrows the caller's communicator, stream and allocator") {
  test::once_on_ranks(2, [](Group& launched) {
    ncclUniqueId id{};
    if (launched.rank() == 0) CHECK(ncclGetUniqueId(&id) == ncclSuccess);
    // As text, because nvcc 13.0 crashes on a vector of this unnamed struct.
    launched.host().broadcast("a test", {id.internal, sizeof(id)}, 0).copy(id.internal, sizeof(id));
    ncclComm_t comm = nullptr;
    CHECK(ncclCommInitRank(&comm, 2, id, launched.rank()) == ncclSuccess);
    sl::Cuda::Stream const stream;
    auto const allocator = std::make_shared<CountingAllocator>();
    {
      Group const world = sl::borrow_nccl(comm, {.stream = stream, .allocator = allocator});
      CHECK(world.stream().get() == stream.get());
      auto const tensor = sl::ones<float>(world, sl::ChunkSpec{}, {2, 1 << 20}, {.shared = true});
      CHECK(allocator->live >= 4 << 20);
      auto const view = tensor.local_shards()[0].view;
      world.all_reduce(view, view, {}, stream);
      CHECK(test::download(world, view).back() == 2);
    }
    CHECK(allocator->live == 0);
    CHECK(comm != nullptr);
    CHECK(ncclCommDestroy(comm) == ncclSuccess);
  });
}

TEST_CASE("CUDA's 16-bit types are dtypes, in registered memory and with Thrust") {
  test::once_on_ranks(2, [](Group& world) {
    auto const tensor =
        sl::ones<__nv_bfloat16>(world, sl::ChunkSpec{}, {2, 1 << 20}, {.shared = true});
    auto const view = tensor.local_shards()[0].view;
    test::with_thrust(world.stream(), [=](auto policy) {
      thrust::fill(policy, view.begin(), view.begin() + 1, __float2bfloat16(3));
    });
    auto const sums = world.allocate<__half>(view.size());
    world.all_reduce(view, sums, {}, world.stream());
    auto const values = test::download(world, sums.data(), 2);
    CHECK(__half2float(values[0]) == 6);
    CHECK(__half2float(values[1]) == 2);
  });
}

TEST_CASE("pinned memory is copied when the stream gets there") {
  test::once_on_ranks(1, [](Group& world) {
    sl::Buffer<int, sl::Pinned> const host{3, {}};
    auto const device = test::upload(world, std::vector{4, 5, 6});
    sl::Cuda::copy(host.data(), device.data(), host.bytes(), world.stream());
    world.synchronize(world.stream());
    CHECK(std::vector(host.begin(), host.end()) == std::vector{4, 5, 6});
  });
}

TEST_CASE("a copy to pageable memory, and a host broadcast to pinned, have ended on return") {
  test::once_on_ranks(2, [](Group& world) {
    auto const device = test::upload(world, std::vector{4, 5, 6, 7});
    std::vector<int> pageable(4);
    sl::Cuda::copy(pageable.data(), device.data(), device.bytes(), world.stream());
    CHECK(pageable == std::vector{4, 5, 6, 7});
    sl::Cuda::copy_rows({.to = pageable.data(),
                         .to_pitch = 4,
                         .from = device.data() + 1,
                         .from_pitch = 8,
                         .row_bytes = 4,
                         .rows = 2},
                        world.stream());
    CHECK(pageable == std::vector{5, 7, 6, 7});

    sl::Buffer<int, sl::Pinned> const pinned{1, {}};
    *pinned.data() = 10 + world.rank();
    state_of(world).transport->host_broadcast(sl::detail::host_call("a test"),
                                              {pinned.data(), pinned.bytes()});
    CHECK(*pinned.data() == 10);
  });
}

TEST_CASE("pinned memory is lent as the CPU's, and host memory never as a GPU's") {
  test::once_on_ranks(1, [](Group& /*world*/) {
    sl::Buffer<float, sl::Pinned> const host{3, {}};
    sl::TensorView<float> const view{host.data(), {3}};
    CHECK(sl::to_dlpack<sl::Pinned>(view, nullptr)->dl_tensor.device.device_type == kDLCPU);
    test::check_throws<sl::UsageError>([&] { return sl::to_dlpack<sl::Cuda>(view, nullptr); },
                                       {"in host memory"});
  });
}

TEST_CASE("host pointers, missing GPUs and too little memory are typed errors") {
  using test::check_throws;
  test::once_on_ranks(1, [](Group& world) {
    std::vector<float> host(4);
    check_throws<sl::UsageError>([&] { world.all_reduce(host, host, {}, world.stream()); },
                                 {"all_reduce's input is in host memory", "Buffer<T, Cuda>"});
    check_throws<sl::DeviceError>([] { sl::Cuda::set_device(99); },
                                  {"no GPU 99", "CUDA_VISIBLE_DEVICES"});
    check_throws<sl::OutOfMemoryError>([&] { return world.allocate<char>(sl::Index{1} << 42); },
                                       {"(4.0 TiB) of GPU 0's memory", "are free"});
    world.barrier(world.stream());
  });
  auto const nothing = [](Group& /*world*/) {};
  check_throws<sl::UsageError>([&] { sl::launch_cuda(2, {.device = 0}, nothing); },
                               {"two ranks are on one GPU"});
  sl::launch_cuda(2, {.share_device = true}, nothing);
}

TEST_CASE("a rank that throws ends the others' waits with its own error") {
  auto const body = [](Group& world) {
    if (world.rank() == 1) throw sl::FileError{"no data"};
    world.barrier(world.stream());
    world.synchronize(world.stream());
  };
  test::check_throws<sl::FileError>([&] { test::once_on_ranks(2, body); },
                                    {"rank 1 failed: no data"});
}
