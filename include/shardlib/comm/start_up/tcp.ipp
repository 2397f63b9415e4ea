#pragma once

#include <shardlib/comm/start_up/tcp.hpp>
#include <shardlib/core/error.hpp>

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <cstring>
#include <memory>

namespace shardlib::detail {

SHARDLIB_BODY bool await(Descriptor const& socket, short events, Deadline deadline) {
  for (pollfd watched{socket.get(), events, 0}; ::poll(&watched, 1, 100) <= 0;) {
    if (is_past(deadline)) return false;
  }
  return true;
}

SHARDLIB_BODY bool Endpoint::is_loopback() const {
  if (storage.ss_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<sockaddr_in6 const&>(storage).sin6_addr);
  }
  return ntohl(reinterpret_cast<sockaddr_in const&>(storage).sin_addr.s_addr) >> 24 == 127;
}

SHARDLIB_BODY std::vector<Endpoint> resolve(std::string const& host, int port, std::string& why) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* first = nullptr;
  if (int const status = ::getaddrinfo(host.c_str(), concat(port).c_str(), &hints, &first)) {
    why = ::gai_strerror(status);
    return {};
  }
  std::unique_ptr<addrinfo, void (*)(addrinfo*)> const list{first, ::freeaddrinfo};
  std::vector<Endpoint> endpoints;
  for (int const family : {AF_INET, AF_INET6}) {
    for (addrinfo const* entry = first; entry != nullptr; entry = entry->ai_next) {
      if (entry->ai_family != family) continue;
      endpoints.push_back({{}, entry->ai_addrlen});
      std::memcpy(endpoints.back().get(), entry->ai_addr, entry->ai_addrlen);
    }
  }
  return endpoints;
}

inline Descriptor open_tcp(Endpoint const& endpoint) {
  Descriptor socket{
      ::socket(endpoint.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
  int const on = 1;
  if (socket) ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return socket;
}

SHARDLIB_BODY Descriptor listen_on(Endpoint const& endpoint, int& error) {
  Descriptor socket = open_tcp(endpoint);
  int const on = 1;
  bool const listens = socket &&
                       ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0 &&
                       ::bind(socket.get(), endpoint.get(), endpoint.length) == 0 &&
                       ::listen(socket.get(), SOMAXCONN) == 0;
  error = errno;
  return listens ? std::move(socket) : Descriptor{};
}

SHARDLIB_BODY Descriptor connect_to(Endpoint const& endpoint, Deadline deadline, int& error) {
  Descriptor socket = open_tcp(endpoint);
  error = socket && ::connect(socket.get(), endpoint.get(), endpoint.length) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    socklen_t length = sizeof(error);
    error = ETIMEDOUT;
    if (await(socket, POLLOUT, deadline))
      ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  }
  if (error != 0) return {};
  // With nobody listening, the kernel may pick that very port, and connect the socket to itself.
  Endpoint own;
  ::getsockname(socket.get(), own.get(), &own.length);
  if (std::memcmp(own.get(), endpoint.get(), endpoint.length) != 0) return socket;
  linger const at_once{1, 0};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
  error = ECONNREFUSED;
  return {};
}

}  // namespace shardlib::detail
