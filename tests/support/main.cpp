#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <sys/mman.h>

#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string>

#include "support/checks.hpp"
#include "support/cuda/rank_limit.hpp"

namespace test {
namespace {

int failed_checks() { return doctest::detail::g_cs->numAssertsFailedCurrentTest_atomic; }

}  // namespace

void reporting_failed_checks(std::function<void()> const& body) {
  int const before = failed_checks();
  body();
  std::cout.flush();
  if (failed_checks() != before) throw std::runtime_error{"a check failed"};
}

void stop_if_over_rank_limit(int ranks) {
  static int launches = 0;
  char const* const limit = std::getenv("SHARDLIB_TEST_MAX_RANKS");
  if (limit == nullptr || ranks <= std::stoi(limit)) {
    ++launches;
    return;
  }
  std::cout << "stopped before a launch of " << ranks << " ranks; launches made: " << launches
            << '\n'
            << std::flush;
  bool const has_failed = failed_checks() > 0 || doctest::detail::g_cs->numTestCasesFailed > 0;
  std::_Exit(has_failed ? 1 : 77);  // doctest would count an exception as a failure
}

void check_message(std::string_view message, std::initializer_list<std::string_view> parts) {
  for (std::string_view const part : parts) {
    CHECK_MESSAGE(message.find(part) != std::string_view::npos,
                  ("'" + std::string{part} + "' is not in: " + std::string{message}));
  }
}

std::shared_ptr<void> map_shared_zeros(std::size_t bytes) {
  void* const data =
      ::mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc{};
  return {data, [bytes](void* pages) { ::munmap(pages, bytes + 1); }};
}

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "shardlib-test-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) throw std::runtime_error{"cannot create " + name};
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace test
