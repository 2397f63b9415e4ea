#pragma once

#include <shardlib/comm/start_up/store_protocol.hpp>
#include <shardlib/comm/start_up/tcp.hpp>
#include <shardlib/core/error.hpp>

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
  ~StoreServer();

  /// Whether a connection could not be taken for lack of descriptors.
  [[nodiscard]] bool ran_out_of_files() const { return ran_out_of_files_; }

 private:
  struct Connection {
    Descriptor socket;
    std::string input{};
    bool is_validated = false;
  };

  [[nodiscard]] bool is_done() const;
  void serve();
  void admit();

  /// False if the connection has ended, or is to be dropped. A rank reads each reply before it asks
  /// again, so one that does not fit in the socket is not a rank's.
  bool hear(Connection& connection);

  Descriptor listener_;
  StoreTable table_;
  std::vector<Connection> connections_;
  std::atomic<Deadline> close_at_ = Deadline::max();
  std::atomic<bool> ran_out_of_files_ = false;
  std::thread thread_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/start_up/store_server.ipp>
#endif
