#include <unistd.h>

#include <algorithm>

#include "cuda_double/self_test/harness.hpp"

namespace cuda_double::test {
namespace {

constexpr std::size_t count = 70'001;  // More than a channel holds.

template <class Formula>
std::vector<int> tabulate(std::size_t size, Formula formula) {
  std::vector<int> values(size);
  for (std::size_t i = 0; i < size; ++i) values[i] = formula(i);
  return values;
}

int value(std::size_t rank, std::size_t i) { return static_cast<int>((i + 3) * (rank + 5) % 101); }

void check_against_loops(Rank const& self) {
  ncclComm_t comm = self.connect();
  cudaStream_t stream = new_stream();
  std::size_t const all = count * self.ranks;
  std::size_t const own = count * self.rank;
  int* const input = upload(tabulate(all, [&](auto i) { return value(self.rank, i); }));
  int* const output = allocate<int>(all);
  auto const holds = [&](int const* data, std::size_t size, auto formula) {
    return download(data, size, stream) == tabulate(size, formula);
  };
  auto const fold = [&](std::size_t i, auto combine) {
    int result = value(0, i);
    for (int rank = 1; rank < self.ranks; ++rank) result = combine(result, value(rank, i));
    return result;
  };

  ok(ncclAllGather(input, output, count, ncclInt32, comm, stream));
  CHECK(holds(output, all, [](auto i) { return value(i / count, i % count); }));
  ok(ncclAllReduce(input, output, count, ncclInt32, ncclMax, comm, stream));
  CHECK(holds(output, count, [&](auto i) { return fold(i, std::ranges::max); }));
  ok(ncclAllReduce(input, output, 2, ncclInt32, ncclMin, comm, stream));
  CHECK(holds(output, 2, [&](auto i) { return fold(i, std::ranges::min); }));
  ok(ncclBroadcast(input, output, count, ncclInt32, self.ranks - 1, comm, stream));
  CHECK(holds(output, count, [&](auto i) { return value(self.ranks - 1, i); }));

  ok(ncclGroupStart());
  for (int peer = 0; peer < self.ranks; ++peer) {
    ok(ncclRecv(output + peer * count, count, ncclInt32, peer, comm, stream));
    ok(ncclSend(input + peer * count, count, ncclInt32, peer, comm, stream));
    ok(ncclSend(nullptr, 0, ncclInt32, peer, comm, stream));
    ok(ncclRecv(nullptr, 0, ncclInt32, peer, comm, stream));
  }
  ok(ncclGroupEnd());
  CHECK(holds(output, all, [&](auto i) { return value(i / count, own + i % count); }));

  ok(ncclReduceScatter(input, input + own, count, ncclInt32, ncclSum, comm, stream));
  CHECK(holds(input + own, count, [&](auto i) { return fold(own + i, std::plus{}); }));
  CHECK(counters().collectives == 6);
  ok(ncclCommFinalize(comm));
  ok(ncclCommDestroy(comm));
}

TEST_CASE("collectives agree with plain loops") {
  for (Schedule const schedule : {Schedule::lazy, Schedule::eager, Schedule::random}) {
    for (int ranks = 1; ranks <= 4; ++ranks) {
      on_ranks(ranks, [=](Rank const& self) {
        set_schedule(schedule, self.rank);
        check_against_loops(self);
      });
    }
  }
}

TEST_CASE("bf16 sums round at every hop") {
  on_ranks(3, [](Rank const& self) {
    ncclComm_t comm = self.connect();
    auto* const data = upload(std::vector(3, __nv_bfloat16{self.rank == 0 ? 256.F : 1.F}));
    ok(ncclAllReduce(data, data, 3, ncclBfloat16, ncclSum, comm, nullptr));
    auto const sums = download(data, 3, nullptr);
    CHECK(static_cast<float>(sums[0]) == 258);  // (1 + 1) + 256
    CHECK(static_cast<float>(sums[1]) == 256);  // (1 + 256) + 1
    CHECK(static_cast<float>(sums[2]) == 256);  // (256 + 1) + 1
  });
}

TEST_CASE("a communicator's operations keep their order across streams") {
  on_ranks(2, [](Rank const& self) {
    set_schedule(Schedule::lazy);
    ncclComm_t comm = self.connect();
    int* const data = upload<int>({self.rank + 1});
    cudaStream_t second = new_stream();
    ok(ncclAllReduce(data, data, 1, ncclInt32, ncclSum, comm, new_stream()));
    ok(ncclAllReduce(data, data, 1, ncclInt32, ncclSum, comm, second));
    CHECK(download(data, 1, second)[0] == 6);
  });
}

TEST_CASE("on one rank, collectives on two streams are independent copies") {
  on_ranks(1, [](Rank const& self) {
    ncclComm_t comm = self.connect();
    cudaStream_t streams[2] = {new_stream(), new_stream()};
    int* data[2] = {upload(std::vector(9 * count, 0)), upload(std::vector(9 * count, 1))};
    for (int seed = 0; seed < 8; ++seed) {
      set_schedule(Schedule::random, seed);
      for (int i : {0, 1, 0, 1, 0, 1}) {
        ok(ncclAllGather(data[i], data[i], 9 * count, ncclInt32, comm, streams[i]));
      }
      ok(cudaDeviceSynchronize());
    }
    for (int i : {0, 1}) CHECK(download(data[i], 9 * count, nullptr) == std::vector(9 * count, i));
  });
}

TEST_CASE("ranks that wait for two communicators in opposite orders do not deadlock") {
  for (int variant = 0; variant < 6; ++variant) {
    on_ranks(2, [=](Rank const& self) {
      set_schedule(variant == 0 ? Schedule::lazy : Schedule::random, variant + self.rank);
      if (variant == 1) starve_by_index(1 - self.rank);
      ncclComm_t comms[2] = {self.connect(), nullptr};
      ok(ncclCommSplit(comms[0], 0, 0, &comms[1], nullptr));
      cudaStream_t streams[2] = {new_stream(), new_stream()};
      int* data[2] = {upload(std::vector(3 * count, 1)), upload(std::vector(3 * count, 1))};
      for (int i : {0, 1}) {
        ok(ncclAllReduce(data[i], data[i], 3 * count, ncclInt32, ncclSum, comms[i], streams[i]));
      }
      ok(ncclCommDestroy(comms[self.rank]));
      for (int i : {0, 1}) CHECK(download(data[i], 1, streams[i])[0] == 2);
    });
  }
}

TEST_CASE("a gather spoils its output for an earlier reader, even while a peer is late") {
  on_ranks(2, [](Rank const& self) {
    ncclComm_t comm = self.connect();
    cudaStream_t compute = new_stream();
    auto* const shard = upload<float>({1});
    auto* const gathered = upload<float>({7, 7});
    starve(compute);
    float seen = 0;
    launch(compute, [&] { seen = gathered[0]; });
    if (self.rank == 1) usleep(50'000);
    ok(ncclAllGather(shard, gathered, 1, ncclFloat, comm, new_stream()));
    ok(cudaDeviceSynchronize());
    CHECK(seen != 7);
  });
}

TEST_CASE("ranks that disagree all get an error") {
  using Collective = std::function<ncclResult_t(int, int*, ncclComm_t)>;
  Collective const disagreements[] = {
      [](int rank, int* data, ncclComm_t comm) {
        return ncclAllReduce(data, data, 1 + rank, ncclInt32, ncclSum, comm, nullptr);
      },
      [](int rank, int* data, ncclComm_t comm) {
        return ncclAllReduce(data, data, 1, rank ? ncclInt32 : ncclFloat, ncclSum, comm, nullptr);
      },
      [](int rank, int* data, ncclComm_t comm) {
        return ncclBroadcast(data, data, 1, ncclInt32, rank, comm, nullptr);
      },
      [](int rank, int* data, ncclComm_t comm) {
        return rank ? ncclAllGather(data + 1, data, 1, ncclInt32, comm, nullptr)
                    : ncclRecv(data, 1, ncclInt32, 1, comm, nullptr);
      },
  };
  for (Collective const& collective : disagreements) {
    on_ranks(2, [&](Rank const& self) {
      ncclComm_t comm = self.connect();
      ok(collective(self.rank, allocate<int>(2), comm));
      while (cudaStreamQuery(nullptr) == cudaErrorNotReady && async_error(comm) == ncclSuccess) {
        usleep(100);
      }
      CHECK(async_error(comm) == ncclInvalidUsage);
      CHECK(last_error_has("ranks disagree"));
      ok(ncclCommAbort(comm));
      ok(cudaStreamQuery(nullptr));
    });
  }
}

TEST_CASE("host pointers, overlaps and lone sends to self are refused") {
  auto const refused = [](char const* reason, auto collective) {
    on_ranks(1, [&](Rank const& self) {
      ncclComm_t comm = self.connect();
      CHECK(collective(allocate<int>(4), comm) != ncclSuccess);
      CHECK(async_error(comm) != ncclSuccess);
      CHECK(last_error_has(reason));
    });
  };
  refused("not within one allocation", [](int* data, ncclComm_t comm) {
    int const host = 0;
    return ncclAllGather(&host, data, 1, ncclInt32, comm, nullptr);
  });
  refused("overlap", [](int* data, ncclComm_t comm) {
    return ncclAllGather(data + 1, data, 2, ncclInt32, comm, nullptr);
  });
  refused("share a group", [](int* data, ncclComm_t comm) {
    return ncclSend(data, 1, ncclInt32, 0, comm, nullptr);
  });
}

}  // namespace
}  // namespace cuda_double::test
