#pragma once

#include <shardlib/core/descriptor.hpp>
#include <shardlib/core/error.hpp>

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <chrono>
#include <string>
#include <vector>

namespace shardlib::detail {

/// Passes file descriptors between one user's processes on one host. The socket is in the abstract
/// namespace, so it leaves no file, and both ends check the other's user id.
class DescriptorSocket {
 public:
  explicit DescriptorSocket(std::string const& name);

  /// Never blocks. False if this user has no socket of that name that takes the descriptor.
  static bool send(std::string const& name, Descriptor const& file);

  /// The next descriptor, or none if it has not come within `patience`.
  Descriptor receive(std::chrono::milliseconds patience);

 private:
  struct Address {
    explicit Address(std::string const& name)
        : length{static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 +
                                        name.copy(path.sun_path + 1, sizeof(path.sun_path) - 1))} {}
    [[nodiscard]] sockaddr const* get() const { return reinterpret_cast<sockaddr const*>(&path); }

    sockaddr_un path{.sun_family = AF_UNIX, .sun_path = {}};
    socklen_t length;
  };

  /// One byte, with room for one descriptor beside it.
  struct Message {
    Message();
    Message(Message const&) = delete;

    char byte = 0;
    iovec payload{&byte, 1};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
    msghdr header{};
  };

  static SystemError too_many_files() {
    return SystemError("cannot receive shared memory: too many open files. Raise `ulimit -n`.");
  }

  static Descriptor open_socket();
  static bool is_own_user(Descriptor const& connection);
  static Descriptor read_descriptor(Descriptor const& connection);

  Descriptor listener_;
  /// Accepted, and yet to speak. A stray one that never does holds nobody up.
  std::vector<Descriptor> connections_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/descriptor_socket.ipp>
#endif
