#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#define DOCTEST_CONFIG_NO_POSIX_SIGNALS  // Some children are meant to crash.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <new>

#include "cuda_double/self_test/harness.hpp"

namespace cuda_double::test {
namespace {

pid_t spawn(std::function<void()> const& body) {
  std::cout.flush();
  pid_t const child = fork();
  REQUIRE(child != -1);
  if (child != 0) return child;

  alarm(30);
  auto const& failures = doctest::detail::g_cs->numAssertsFailedCurrentTest_atomic;
  int const inherited = failures;
  try {
    body();
  } catch (...) {
    std::abort();  // Unwinding would run the remaining tests in this child too.
  }
  std::cout.flush();
  _exit(failures == inherited ? 0 : 1);
}

int join(pid_t child) {
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return status;
}

struct Mailbox {
  ncclUniqueId id{};
  std::atomic<bool> filled = false;
};

}  // namespace

int status_of(std::function<void()> const& body) { return join(spawn(body)); }

void isolated(std::function<void()> const& body) { CHECK(status_of(body) == 0); }

void on_ranks(int ranks, std::function<void(Rank const&)> const& body) {
  void* const shared =
      mmap(nullptr, sizeof(Mailbox), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  REQUIRE(shared != MAP_FAILED);
  auto* const mailbox = new (shared) Mailbox;

  std::vector<pid_t> children(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    children[rank] = spawn([&] {
      if (rank == 0) {
        ok(ncclGetUniqueId(&mailbox->id));
        mailbox->filled = true;
      }
      while (!mailbox->filled) usleep(100);
      body({rank, ranks, mailbox->id});
    });
  }
  for (pid_t const child : children) CHECK(join(child) == 0);
  munmap(shared, sizeof(Mailbox));
}

ncclComm_t Rank::connect() const {
  ncclComm_t comm = nullptr;
  ok(cudaSetDevice(rank));
  ok(ncclCommInitRank(&comm, ranks, id, rank));
  return comm;
}

ncclResult_t async_error(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  ok(ncclCommGetAsyncError(comm, &state));
  return state;
}

ncclResult_t settle(ncclComm_t comm) {
  while (async_error(comm) == ncclInProgress) usleep(100);
  return async_error(comm);
}

bool last_error_has(std::string const& text) {
  return std::string{ncclGetLastError(nullptr)}.find(text) != std::string::npos;
}

cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

void order(cudaStream_t first, cudaStream_t second) {
  cudaEvent_t event = nullptr;
  ok(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  ok(cudaEventRecord(event, first));
  ok(cudaStreamWaitEvent(second, event));
  ok(cudaEventDestroy(event));
}

TEST_CASE("a failed check in a child reaches the parent") {
  int const status = status_of([] {
    close(STDOUT_FILENO);
    CHECK(false);
  });
  CHECK(status != 0);
}

}  // namespace cuda_double::test
