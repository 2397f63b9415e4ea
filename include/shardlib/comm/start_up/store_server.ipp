#pragma once

#include <shardlib/comm/start_up/store_server.hpp>

#include <algorithm>
#include <array>
#include <chrono>

namespace shardlib::detail {

SHARDLIB_BODY StoreServer::~StoreServer() {
  close_at_ = AwakeClock::now() + std::chrono::seconds{5};
  thread_.join();
}

SHARDLIB_BODY bool StoreServer::is_done() const {
  Deadline const close_at = close_at_;
  return close_at != Deadline::max() &&
         (is_past(close_at) || std::ranges::none_of(connections_, &Connection::is_validated));
}

SHARDLIB_BODY void StoreServer::serve() {
  std::vector<pollfd> watched;
  while (!is_done()) {
    watched.assign(1, {listener_.get(), POLLIN, 0});
    for (Connection const& each : connections_) watched.push_back({each.socket.get(), POLLIN, 0});
    if (::poll(watched.data(), watched.size(), 10) <= 0) continue;
    for (std::size_t i = 0; i < connections_.size(); ++i) {
      if (watched[i + 1].revents != 0 && !hear(connections_[i])) connections_[i].socket = {};
    }
    std::erase_if(connections_, [](Connection const& each) { return !each.socket; });
    if (watched.front().revents != 0) admit();
  }
}

SHARDLIB_BODY void StoreServer::admit() {
  while (Descriptor socket{
      ::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    connections_.push_back({std::move(socket)});
  }
  if (errno != EMFILE && errno != ENFILE) return;
  ran_out_of_files_ = true;
  auto const oldest = std::ranges::find(connections_, false, &Connection::is_validated);
  if (oldest != connections_.end()) connections_.erase(oldest);
  std::this_thread::sleep_for(std::chrono::milliseconds{1});
}

SHARDLIB_BODY bool StoreServer::hear(Connection& connection) {
  std::array<char, 4096> bytes{};
  ssize_t const count = ::recv(connection.socket.get(), bytes.data(), bytes.size(), 0);
  if (count <= 0) return count < 0 && (errno == EAGAIN || errno == EINTR);
  connection.input.append(bytes.data(), static_cast<std::size_t>(count));
  std::string_view rest = connection.input;
  std::string output;
  auto outcome = StoreTable::Outcome::answered;
  while (outcome == StoreTable::Outcome::answered) {
    outcome = table_.serve(rest, connection.is_validated, output);
  }
  connection.input.erase(0, connection.input.size() - rest.size());
  return outcome != StoreTable::Outcome::refused &&
         ::send(connection.socket.get(), output.data(), output.size(), MSG_NOSIGNAL) ==
             std::ssize(output);
}

}  // namespace shardlib::detail
