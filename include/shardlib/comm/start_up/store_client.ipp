#pragma once

#include <shardlib/comm/start_up/store_client.hpp>
#include <shardlib/core/error.hpp>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY StoreClient::StoreClient(std::string const& host, int port, std::string owner,
                                       Deadline deadline)
    : owner_{std::move(owner)}, place_{concat(quote(host), " port ", port)}, deadline_{deadline} {
  std::string why;
  while (!try_to_connect(host, port, why) || !try_to_greet(why)) {
    if (is_past(deadline)) {
      throw TimeoutError(owner_, " never arrived: nothing answered at ", place_, " (", why,
                         "). Check that it started, and MASTER_ADDR and MASTER_PORT.");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds{20});
  }
}

SHARDLIB_BODY StoreClient::StoreClient(Descriptor socket, std::string owner, Deadline deadline)
    : owner_{std::move(owner)},
      place_{"its socket"},
      deadline_{deadline},
      socket_{std::move(socket)} {
  greet();
}

SHARDLIB_BODY std::int64_t StoreClient::add(std::string const& key, std::int64_t amount) {
  send(store_message(StoreOpcode::add, key, amount));
  return receive<std::int64_t>();
}

SHARDLIB_BODY bool StoreClient::has(std::string const& key) {
  send(store_message(StoreOpcode::check, std::uint64_t{1}, key));
  return receive<std::uint8_t>() == 0;
}

SHARDLIB_BODY std::optional<std::string> StoreClient::find(std::string const& key) {
  if (!has(key)) return std::nullopt;
  send(store_message(StoreOpcode::get, key));
  auto const length = receive<std::uint64_t>();
  if (length > max_store_string) {
    throw SystemError(owner_, " at ", place_, " sent a value of ", length,
                      " bytes, past the limit of ", max_store_string,
                      ". Give the job a MASTER_PORT of its own.");
  }
  std::string value(length, '\0');
  receive(value.data(), length);
  return value;
}

SHARDLIB_BODY void StoreClient::greet() {
  send(store_message(StoreOpcode::validate, store_magic, StoreOpcode::ping, nonce));
  if (receive<std::uint32_t>() != nonce) refuse_stranger();
  has_greeted_ = true;
}

SHARDLIB_BODY bool StoreClient::try_to_connect(std::string const& host, int port,
                                               std::string& why) {
  for (Endpoint const& endpoint : resolve(host, port, why)) {
    int error = 0;
    auto const soon = AwakeClock::now() + std::chrono::seconds{5};
    socket_ = connect_to(endpoint, std::min(deadline_, soon), error);
    if (socket_) return true;
    why = errno_text(error);
  }
  return false;
}

SHARDLIB_BODY bool StoreClient::try_to_greet(std::string& why) {
  try {
    greet();
  } catch (RankError const&) {
    auto const soon = AwakeClock::now() + std::chrono::seconds{30};
    resets_end_ = std::min({resets_end_, deadline_, soon});
    if (is_past(resets_end_)) refuse_stranger();
    why = "it closed the connection";
  }
  return has_greeted_;
}

SHARDLIB_BODY Deadline StoreClient::patience() const {
  return has_greeted_ ? std::max(deadline_, AwakeClock::now() + std::chrono::seconds{1})
                      : deadline_;
}

SHARDLIB_BODY void StoreClient::send(std::string_view bytes) {
  while (!bytes.empty()) {
    if (!await(socket_, POLLOUT, patience())) give_up();
    bytes.remove_prefix(moved(::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL)));
  }
}

SHARDLIB_BODY void StoreClient::receive(char* data, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    if (!await(socket_, POLLIN, patience())) give_up();
    done += moved(::recv(socket_.get(), data + done, bytes - done, 0));
  }
}

SHARDLIB_BODY std::size_t StoreClient::moved(ssize_t count) const {
  if (count > 0) return static_cast<std::size_t>(count);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  throw RankError(
      owner_, " closed ", place_,
      " during the start of the job. See its output, and check that it has the same WORLD_SIZE.");
}

SHARDLIB_BODY void StoreClient::give_up() const {
  if (!has_greeted_) refuse_stranger();
  throw TimeoutError(owner_, " stopped answering at ", place_,
                     " during the start of the job. Check the network between the hosts.");
}

SHARDLIB_BODY void StoreClient::refuse_stranger() const {
  throw SystemError("what listens at ", place_, " is not ", owner_,
                    ", so the port is in use by another program. Set MASTER_PORT to a free one.");
}

}  // namespace shardlib::detail
