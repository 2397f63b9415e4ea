#pragma once

#include <shardlib/comm/start_up/store_protocol.hpp>
#include <shardlib/comm/start_up/tcp.hpp>

#include <array>
#include <atomic>
#include <thread>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Rank 0's store, where no launcher offers one. It serves from a thread, for as long as start-up
/// lasts. A stray connection is dropped at its first wrong byte, and a silent one holds nobody up.
class StoreServer {
 public:
  StoreServer(Descriptor listener, int ranks)
      : listener_{std::move(listener)},
        table_{16 * static_cast<std::size_t>(ranks) + 64},
        thread_{[this] { ignoring_errors([this] { serve(); }); }} {}

  /// Gives ranks a moment to collect their replies.
  ~StoreServer() {
    close_at_ = std::chrono::steady_clock::now() + std::chrono::seconds{5};
    thread_.join();
  }

  /// Whether a connection could not be taken for lack of descriptors.
  [[nodiscard]] bool ran_out_of_files() const { return ran_out_of_files_; }

 private:
  struct Connection {
    Descriptor socket;
    std::string input{};
    bool is_validated = false;
  };

  [[nodiscard]] bool is_done() const {
    Deadline const close_at = close_at_;
    return close_at != Deadline::max() &&
           (is_past(close_at) || std::ranges::none_of(connections_, &Connection::is_validated));
  }

  void serve() {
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

  void admit() {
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

  /// False if the connection has ended, or is to be dropped. A rank reads each reply before it asks
  /// again, so one that does not fit in the socket is not a rank's.
  bool hear(Connection& connection) {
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

  Descriptor listener_;
  StoreTable table_;
  std::vector<Connection> connections_;
  std::atomic<Deadline> close_at_ = Deadline::max();
  std::atomic<bool> ran_out_of_files_ = false;
  std::thread thread_;
};

}  // namespace shardlib::detail
