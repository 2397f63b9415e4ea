#pragma once

#include <shardlib/comm/start_up/meeting.hpp>

#include <sys/socket.h>

#include <array>
#include <map>
#include <string>

#include "fuzz/target.hpp"

// What a process is told as it starts. Nothing here touches the network or the real environment.

namespace fuzz {

/// The input is NAME=value, parted by zero bytes.
inline void run_launcher(std::string_view input) {
  std::map<std::string, std::string, std::less<>> variables;
  for (std::string_view const entry : split(input, '\0', 64)) {
    auto const sides = split(entry, '=', 2);
    variables.emplace(sides.front(), sides.back());
  }
  auto const lookup = [&](char const* name) -> char const* {
    auto const found = variables.find(name);
    return found == variables.end() ? nullptr : found->second.c_str();
  };
  sl::Launcher found;
  auto const read = [&] { found = sl::detail::read_launcher(lookup); };
  if (!accepts<sl::UsageError>("", read)) return;
  int const local_rank = found.local_rank.value_or(0);
  int const local_size = found.local_size.value_or(found.size);
  require(0 <= found.rank && found.rank < found.size && found.size <= 1 << 20, "a rank of the job");
  require(0 <= local_rank && local_rank < local_size && local_size <= found.size,
          "a rank of the host");
  require(0 <= found.port && found.port < 65536, "a port");
  require(found.size == 1 || found.offers_mpi || (found.port != 0 && !found.address.empty()),
          "ranks have a way to meet");
}

inline Seeds launcher_seeds() {
  Seeds seeds{
      "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=29500 "
      "TORCHELASTIC_RUN_ID=x TORCHELASTIC_USE_AGENT_STORE=True",
      "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
      "OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=n WORLD_SIZE=4",
      "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=5 SLURM_NTASKS=5 SLURM_LOCALID=1 SLURM_NODEID=1 "
      "SLURM_STEP_TASKS_PER_NODE=2(x2),1 SLURM_STEP_NODELIST=r[2,5]n[07-09],x SLURM_JOB_ID=77 "
      "SLURM_STEP_ID=0 PMIX_RANK=3"};
  for (std::string& seed : seeds) std::ranges::replace(seed, ' ', '\0');
  return seeds;
}

/// The store's replies, and a mark if it hangs up, when the requests come `step` bytes at a time.
inline std::string replies_to(std::string_view requests, std::size_t step) {
  using sl::detail::StoreTable;
  StoreTable table{8};
  bool is_validated = false;
  std::string held;
  std::string replies;
  for (std::size_t at = 0; at < requests.size(); at += step) {
    std::string_view rest = held += requests.substr(at, step);
    auto outcome = StoreTable::Outcome::answered;
    while (outcome == StoreTable::Outcome::answered)
      outcome = table.serve(rest, is_validated, replies);
    if (outcome == StoreTable::Outcome::refused) return replies + "refused";
    held = std::string{rest};
    require(held.size() <= 2 * (sl::detail::max_store_string + 8), "it holds one request at most");
  }
  return replies;
}

inline void hear_replies(std::string_view replies) {
  using sl::detail::Descriptor;
  std::array<int, 2> ends{};
  require(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "a socket pair");
  Descriptor const store{ends[0]};
  if (!replies.empty()) require(::send(store.get(), replies.data(), replies.size(), 0) > 0, "sent");
  ::shutdown(store.get(), SHUT_WR);
  accepts<sl::Error>("rank 0", [&] {
    sl::detail::StoreClient client{Descriptor{ends[1]}, "rank 0", sl::detail::Deadline::max()};
    client.add("claims", 1);
    for (char const* const key : {"leader", "reply"}) {
      require(client.find(key).value_or("").size() <= sl::detail::max_store_string,
              "a short value");
    }
  });
}

inline void hear_welcome(std::string_view text) {
  constexpr int ranks = 8;
  accepts<sl::Error>("", [&] {
    auto const welcome = sl::detail::parse_welcome(std::string{text}, ranks);
    require(0 <= welcome.local_rank && welcome.local_rank < ranks, "a rank of the host");
    require(!welcome.is_one_host || sl::printable(welcome.secret) == welcome.secret,
            "a socket's name is plain text");
  });
}

inline void hear_guest(std::string_view text) {
  auto const [name, rank, size, host] = sl::detail::parse_guest(std::string{text});
  require(concat(text, "   ").starts_with(concat(name, ' ', rank, ' ', size, ' ', host)),
          "the words keep their order");
}

/// The first byte says who hears the rest: the store, its client, a rank or rank 0.
inline void run_start_up(std::string_view input) {
  if (input.empty()) return;
  std::string_view const bytes = input.substr(1);
  if (input[0] == 'c') return hear_replies(bytes);
  if (input[0] == 'w') return hear_welcome(bytes);
  if (input[0] == 'g') return hear_guest(bytes);
  require(replies_to(bytes, input.size()) == replies_to(bytes, 1 + (input[0] & 63)),
          "the store answers alike however requests are cut");
}

inline Seeds start_up_seeds() {
  using enum sl::detail::StoreOpcode;
  using sl::detail::store_message;
  std::string const key = "leader";
  std::string const name = "shardlib-1-2";
  std::string const find = store_message(check, std::uint64_t{1}, key, get, key);
  std::string const requests =
      store_message(validate, sl::detail::store_magic, ping, sl::detail::StoreClient::nonce, set,
                    key, name, add, key + "/claims", std::int64_t{1}) +
      find + find;
  return {'\2' + requests,
          'c' + replies_to(requests, requests.size()),
          'w' + to_string(sl::detail::Welcome{true, 1, name}),
          'w' + to_string(sl::detail::Welcome{false, 7, std::string(128, '\1')}),
          'w' + sl::detail::refusal_of({sl::ErrorKind::timeout, "rank 2 never arrived"}),
          'g' + to_string(sl::detail::Guest{name, "1", "8", "99"})};
}

}  // namespace fuzz
