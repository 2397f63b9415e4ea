#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "cuda_double/self_test/harness.hpp"

namespace cuda_double::test {
namespace {

ncclComm_t connect_without_blocking(Rank const& self) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  ok(cudaSetDevice(self.rank));
  CHECK(ncclCommInitRankConfig(&comm, self.ranks, self.id, self.rank, &config) == ncclInProgress);
  ok(settle(comm));
  return comm;
}

ncclResult_t add_up(int* data, ncclComm_t comm) {
  return ncclAllReduce(data, data, 1, ncclInt32, ncclSum, comm, nullptr);
}

TEST_CASE("an operation in progress reaches its stream only after polls") {
  on_ranks(2, [](Rank const& self) {
    ncclComm_t comm = connect_without_blocking(self);
    int* const data = upload<int>({1});
    CHECK(add_up(data, comm) == ncclInProgress);
    CHECK(download(data, 1, nullptr)[0] == 1);
    ok(settle(comm));
    CHECK(download(data, 1, nullptr)[0] == 2);

    int deferred = 0;
    for (int i = 0; i < 20; ++i) {
      if (add_up(data, comm) == ncclInProgress) ++deferred;
      ok(settle(comm));
    }
    CHECK((deferred > 0 && deferred < 20));
    CHECK(ncclCommFinalize(comm) == ncclInProgress);
    ok(settle(comm));
    ok(ncclCommDestroy(comm));
    CHECK(download(data, 1, nullptr)[0] == 1 << 21);
  });
}

TEST_CASE("calling again before the polls end is an error") {
  on_ranks(2, [](Rank const& self) {
    ncclComm_t comm = connect_without_blocking(self);
    int* const data = upload<int>({1});
    CHECK(add_up(data, comm) == ncclInProgress);
    CHECK(add_up(data, comm) == ncclInvalidArgument);
    CHECK(settle(comm) == ncclInvalidArgument);
    ok(ncclCommAbort(comm));
  });
}

TEST_CASE("a split orders by key, inherits the configuration, and ends when the parent is polled") {
  on_ranks(4, [](Rank const& self) {
    ncclComm_t parent = connect_without_blocking(self);
    for (ncclResult_t const answer : {ncclInProgress, ncclSuccess, ncclInProgress}) {
      int const color = self.rank == 3 ? NCCL_SPLIT_NOCOLOR : self.rank % 2;
      ncclComm_t child = nullptr;
      CHECK(ncclCommSplit(parent, color, -self.rank, &child, nullptr) == answer);
      CHECK(child == nullptr);
      ok(settle(parent));
      CHECK((child == nullptr) == (self.rank == 3));
      if (child == nullptr) continue;

      int rank = -1;
      ok(ncclCommUserRank(child, &rank));
      CHECK(rank == (self.rank == 0 ? 1 : 0));
      int* const data = upload<int>({self.rank + 10});
      CHECK(add_up(data, child) == ncclInProgress);
      ok(settle(child));
      CHECK(download(data, 1, nullptr)[0] == (color == 0 ? 22 : 11));
      ok(ncclCommDestroy(child));
    }
  });
}

TEST_CASE("two ranks share a device only if their host ids differ") {
  on_ranks(2, [](Rank const& self) {
    ncclComm_t comm = nullptr;
    CHECK(ncclCommInitRank(&comm, 2, self.id, self.rank) == ncclInvalidUsage);
    CHECK(last_error_has("Duplicate GPU detected"));
  });
  on_ranks(2, [](Rank const& self) {
    setenv("NCCL_HOSTID", self.rank == 0 ? "rank0" : "rank1", 1);
    ncclComm_t comm = nullptr;
    ok(ncclCommInitRank(&comm, 2, self.id, self.rank));
  });
}

TEST_CASE("a stalled rank blocks no query, and an abort ends the wait") {
  on_ranks(2, [](Rank const& self) {
    ncclComm_t comm = self.connect();
    if (self.rank == 1) stall_collectives();
    ok(add_up(allocate<int>(1), comm));
    for (int i = 0; i < 20; ++i, usleep(500)) CHECK(cudaStreamQuery(nullptr) == cudaErrorNotReady);
    ok(async_error(comm));
    std::thread watchdog{[=] {
      usleep(10'000);
      ok(ncclCommAbort(comm));
    }};
    ok(cudaStreamSynchronize(nullptr));
    watchdog.join();
  });
}

TEST_CASE("injected errors come when they are due") {
  on_ranks(1, [](Rank const& self) {
    ncclComm_t comm = self.connect();
    int* const data = allocate<int>(1);
    fail_nccl_call(3, ncclSystemError);
    ok(add_up(data, comm));
    ok(ncclGroupStart());
    CHECK(add_up(data, comm) == ncclSystemError);
    CHECK(ncclGroupEnd() == ncclSystemError);
    ok(add_up(data, comm));
    raise_async_error(ncclRemoteError);
    CHECK(async_error(comm) == ncclRemoteError);
    CHECK(add_up(data, comm) == ncclRemoteError);
    ok(ncclCommAbort(comm));
    ok(cudaDeviceSynchronize());
  });
}

TEST_CASE("registrations are counted while they last") {
  on_ranks(1, [](Rank const& self) {
    ncclComm_t comm = self.connect();
    void* registration = nullptr;
    ok(ncclCommRegister(comm, allocate<char>(64), 64, &registration));
    CHECK(counters().registrations == 1);
    ok(ncclCommDeregister(comm, registration));
    CHECK(counters().registrations == 0);
    CHECK(ncclCommDeregister(comm, registration) == ncclInvalidUsage);
  });
}

}  // namespace
}  // namespace cuda_double::test
