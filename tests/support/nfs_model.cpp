#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>
#include <string>

#include "support/nfs_model.hpp"

namespace test::nfs {

namespace {

constexpr int absent = -1;

struct Client {
  std::mutex mutex;
  std::string root;
  /// A folder's descriptor, or `absent`.
  std::map<std::string, int> names;
};

Client& client() {
  static Client one;
  return one;
}

std::atomic<bool> has_root = false;

/// A system call, because the C library's function is one of those that come here.
int open_folder(std::string const& path) {
  return static_cast<int>(
      ::syscall(SYS_openat, AT_FDCWD, path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
}

template <class Predicate>
void forget(Predicate is_forgotten) {
  if (!has_root) return;
  std::scoped_lock const lock{client().mutex};
  std::erase_if(client().names, [&](auto const& name) {
    bool const goes = is_forgotten(name.first);
    if (goes && name.second != absent) ::close(name.second);
    return goes;
  });
}

}  // namespace

void mount(char const* root) {
  forget([](std::string const& /*name*/) { return true; });
  client().root = root == nullptr ? "" : root;
  has_root = root != nullptr;
}

bool is_mounted() { return has_root; }

char const* look_up(char const* path) {
  if (!has_root || !std::string_view{path}.starts_with(client().root + '/')) return path;
  std::scoped_lock const lock{client().mutex};
  thread_local std::array<std::string, 2> results;
  thread_local std::size_t turn = 0;
  std::string& real = results.at(++turn % 2) = client().root;
  std::string const whole = path;
  for (std::size_t at = real.size(); at < whole.size();) {
    std::size_t const end = std::min(whole.find('/', at + 1), whole.size());
    real += whole.substr(at, end - at);
    at = end;
    auto known = client().names.find(whole.substr(0, end));
    if (known == client().names.end()) {
      int const folder = open_folder(real);
      if (folder < 0 && errno != ENOENT) continue;
      known = client().names.emplace(whole.substr(0, end), folder).first;
    }
    if (known->second == absent) return nullptr;
    real = "/proc/self/fd/" + std::to_string(known->second) + "/.";
  }
  return real.c_str();
}

void note_opened(char const* path) {
  std::string const folder = std::string{path} + '/';
  forget([&](std::string const& name) {
    return name.starts_with(folder) && name.find('/', folder.size()) == std::string::npos;
  });
}

void note_changed(char const* path) {
  forget([&](std::string const& name) {
    return name == path || name.starts_with(std::string{path} + '/');
  });
}

}  // namespace test::nfs
