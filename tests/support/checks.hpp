#pragma once

#include <doctest/doctest.h>

#include <cstring>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Helpers that need no placement.

namespace test {

/// Wraps the body of a rank that is a process, so that its failed checks fail the test.
void reporting_failed_checks(std::function<void()> const& body);

void check_message(std::string_view message, std::initializer_list<std::string_view> parts);

/// Checks that `work` throws an `Error` whose message holds each of `parts`.
template <class Error, class Work>
void check_throws(Work const& work, std::initializer_list<std::string_view> parts) {
  try {
    work();
  } catch (Error const& error) {
    return check_message(error.what(), parts);
  }
  FAIL_CHECK("nothing was thrown");
}

template <class A, class B>
bool same_bits(A const& a, B const& b) {
  static_assert(sizeof(*a.data()) == sizeof(*b.data()));
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(*a.data())) == 0);
}

std::shared_ptr<void> map_shared_zeros(std::size_t bytes);

/// Zeroed memory through which ranks return results, even when they are processes.
template <class T>
class SharedArray : public std::span<T> {
 public:
  explicit SharedArray(std::size_t count) : memory_{map_shared_zeros(count * sizeof(T))} {
    std::span<T>::operator=({static_cast<T*>(memory_.get()), count});
  }

 private:
  std::shared_ptr<void> memory_;
};

/// A new, empty folder that is removed with all that it holds.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(ScratchFolder const&) = delete;
  ScratchFolder& operator=(ScratchFolder const&) = delete;
  ~ScratchFolder();

  [[nodiscard]] std::filesystem::path const& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace test
