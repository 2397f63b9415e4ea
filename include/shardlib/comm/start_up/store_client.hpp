#pragma once

#include <shardlib/comm/start_up/store_protocol.hpp>
#include <shardlib/comm/start_up/tcp.hpp>

#include <optional>
#include <string>

namespace shardlib::detail {

/// A connection to torchrun's store, or to rank 0's.
class StoreClient {
 public:
  /// The client sends this number in its greeting, and knows a store by the echo.
  static constexpr std::uint32_t nonce = 0x5ba4d11b;

  /// Tries until the deadline, since the store may start last. `owner` is who serves it.
  StoreClient(std::string const& host, int port, std::string owner, Deadline deadline);

  /// Greets the store over a socket that is already connected.
  StoreClient(Descriptor socket, std::string owner, Deadline deadline);

  void set(std::string const& key, std::string const& value) {
    send(store_message(StoreOpcode::set, key, value.substr(0, max_store_string)));
  }

  std::int64_t add(std::string const& key, std::int64_t amount);
  bool has(std::string const& key);
  std::optional<std::string> find(std::string const& key);

 private:
  void greet();
  bool try_to_connect(std::string const& host, int port, std::string& why);

  /// A store that many ranks reach at once resets some connections after they seem to be open.
  /// Only one that keeps doing so is another program.
  bool try_to_greet(std::string& why);

  /// A last few requests may follow the deadline, to find out who is missing.
  [[nodiscard]] Deadline patience() const;
  void send(std::string_view bytes);
  void receive(char* data, std::size_t bytes);

  template <class T>
  T receive() {
    T value{};
    receive(reinterpret_cast<char*>(&value), sizeof(value));
    return value;
  }

  [[nodiscard]] std::size_t moved(ssize_t count) const;
  [[noreturn]] void give_up() const;
  [[noreturn]] void refuse_stranger() const;

  std::string owner_;
  std::string place_;
  Deadline deadline_;
  Deadline resets_end_ = Deadline::max();
  Descriptor socket_;
  bool has_greeted_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/start_up/store_client.ipp>
#endif
