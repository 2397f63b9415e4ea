#pragma once

#include <atomic>
#include <cstdint>

// Stands between the program and the C library's calls that change files, to fail one, to hold
// it up or to kill the process there.

namespace test {

/// Lives in memory that ranks share.
struct FileFaults {
  /// How many calls there have been.
  std::atomic<int> calls;
  /// The call, counted from 1, that goes wrong. Zero for none.
  int fatal_call;
  /// What it fails with. Zero kills the process instead.
  int error;
  /// Whether every later write fails too, as on a full disk.
  bool persists;
  /// Acts as a file system that cannot exchange two names, or give a file a second one.
  bool lacks_exchange;
  /// Calls wait for as long as this is set, as on a slow disk.
  std::atomic<bool> stalls;
  /// The disk has failed to take a mapped page. As in Linux, one call learns of that.
  std::atomic<bool> has_lost_page{};
};

/// Applies to all threads of this process, until it is called with null.
void inject(FileFaults* faults);

}  // namespace test
