#pragma once

#include <shardlib/comm/shm/descriptor_socket.hpp>

#include <poll.h>

#include <cstddef>
#include <cstring>

namespace shardlib::detail {

SHARDLIB_BODY DescriptorSocket::DescriptorSocket(std::string const& name)
    : listener_{open_socket()} {
  Address const address{name};
  if (::bind(listener_.get(), address.get(), address.length) != 0 ||
      ::listen(listener_.get(), SOMAXCONN) != 0) {
    throw SystemError("cannot listen on the local socket ", name, ": ", errno_text(), '.');
  }
}

SHARDLIB_BODY bool DescriptorSocket::send(std::string const& name, Descriptor const& file) {
  Descriptor const connection = open_socket();
  Address const address{name};
  if (::connect(connection.get(), address.get(), address.length) != 0) return false;
  Message message;
  cmsghdr* const control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(sizeof(int));
  int const number = file.get();
  std::memcpy(CMSG_DATA(control), &number, sizeof(number));
  return is_own_user(connection) && ::sendmsg(connection.get(), &message.header, MSG_NOSIGNAL) == 1;
}

SHARDLIB_BODY Descriptor DescriptorSocket::receive(std::chrono::milliseconds patience) {
  std::vector<pollfd> watched{{listener_.get(), POLLIN, 0}};
  for (Descriptor const& connection : connections_)
    watched.push_back({connection.get(), POLLIN, 0});
  if (::poll(watched.data(), watched.size(), static_cast<int>(patience.count())) <= 0) return {};
  for (std::size_t i = 0; i < connections_.size(); ++i) {
    if (watched[i + 1].revents == 0) continue;
    Descriptor file = read_descriptor(connections_[i]);
    connections_.erase(connections_.begin() + static_cast<std::ptrdiff_t>(i));
    return file;
  }
  Descriptor connection{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)};
  if (!connection && (errno == EMFILE || errno == ENFILE)) throw too_many_files();
  if (connection && is_own_user(connection)) connections_.push_back(std::move(connection));
  return {};
}

SHARDLIB_BODY DescriptorSocket::Message::Message() {
  header.msg_iov = &payload;
  header.msg_iovlen = 1;
  header.msg_control = control.data();
  header.msg_controllen = control.size();
}

SHARDLIB_BODY Descriptor DescriptorSocket::open_socket() {
  Descriptor socket{::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
  if (!socket) throw SystemError("cannot open a local socket: ", errno_text(), '.');
  return socket;
}

SHARDLIB_BODY bool DescriptorSocket::is_own_user(Descriptor const& connection) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return ::getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == ::geteuid();
}

SHARDLIB_BODY Descriptor DescriptorSocket::read_descriptor(Descriptor const& connection) {
  Message message;
  if (::recvmsg(connection.get(), &message.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) != 1) return {};
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) throw too_many_files();
  cmsghdr* const control = CMSG_FIRSTHDR(&message.header);
  if (control == nullptr || control->cmsg_type != SCM_RIGHTS) return {};
  int number = -1;
  std::memcpy(&number, CMSG_DATA(control), sizeof(number));
  return Descriptor{number};
}

}  // namespace shardlib::detail
