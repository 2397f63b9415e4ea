#pragma once

#include <shardlib/comm/launcher.hpp>
#include <shardlib/comm/shm/process_job.hpp>
#include <shardlib/comm/start_up/messages.hpp>
#include <shardlib/comm/start_up/store_client.hpp>
#include <shardlib/comm/start_up/store_server.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/device/host_id.hpp>

#include <algorithm>
#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

// Note [Meeting]
// A store may outlive an attempt, and torchrun's count of restarts can differ between hosts, so no
// key is trusted for being there. Rank 0 publishes a random name under "leader". Every other rank
// keeps looking at that key, and signs in under each name that it sees, with a random name of its
// own. Rank 0 reads only what is under its name, and replies under theirs. A rank takes three keys.

namespace shardlib::detail {

/// Makes the secret on rank 0, given whether all ranks are on one host.
using SecretMaker = Callback<std::string(bool)>;

/// Where ranks find each other, without MPI. See Note [Meeting].
class Meeting {
 public:
  Meeting(Launcher launcher, std::chrono::milliseconds timeout)
      : launcher_{std::move(launcher)},
        timeout_{timeout},
        deadline_{AwakeClock::now() + timeout},
        prefix_{concat("shardlib/", hash_text(launcher_.job), '/')} {}

  /// Collective. A failure that rank 0 sees is thrown on every rank that has arrived.
  Welcome attend(SecretMaker make_secret) {
    std::string host = is_known_local() && !launcher_.has_store ? "127.0.0.1" : launcher_.address;
    if (launcher_.rank == 0 && !launcher_.has_store) server_.emplace(listen(host), launcher_.size);
    StoreClient store{host, launcher_.port, launcher_.has_store ? "torchrun" : "rank 0", deadline_};
    return launcher_.rank == 0 ? lead(store, make_secret) : follow(store);
  }

 private:
  [[nodiscard]] bool is_known_local() const { return launcher_.local_size == launcher_.size; }

  /// Listens on the named address alone, unless other hosts could not reach that. `host` becomes
  /// the address that rank 0 itself should connect to.
  Descriptor listen(std::string& host) const {
    std::string why = "it has no address";
    std::vector<Endpoint> const named = resolve(host, launcher_.port, why);
    if (named.empty()) {
      throw SystemError("cannot find the host ", quote(host), ": ", why, ". Correct MASTER_ADDR.");
    }
    // Debian gives a host's own name a loopback address.
    bool const is_hidden = launcher_.local_size && !is_known_local() &&
                           named.front().is_loopback() && host != "localhost" &&
                           !host.starts_with("127.") && host != "::1";
    int error = EADDRNOTAVAIL;
    Descriptor socket = is_hidden ? Descriptor{} : listen_on(named.front(), error);
    if (!socket && error == EADDRNOTAVAIL && !is_known_local()) {
      bool const is_ipv4 = named.front().storage.ss_family == AF_INET;
      socket = listen_on(resolve(is_ipv4 ? "0.0.0.0" : "::", launcher_.port, why).at(0), error);
      host = is_ipv4 ? "127.0.0.1" : "::1";
    }
    if (socket) return socket;
    throw SystemError("rank 0 cannot listen on port ", launcher_.port, ": ", errno_text(error),
                      ". Set MASTER_PORT to a free port, and start only one rank 0.");
  }

  [[nodiscard]] std::string seat(std::string const& leader, int rank) const {
    return concat(prefix_, leader, '/', rank);
  }

  /// Sleeps longer in each round, so that a large job does not swamp the store.
  void pause(int& round) const {
    int const longest = 20 + launcher_.size / 32;
    std::this_thread::sleep_for(std::chrono::milliseconds{std::min(++round, longest)});
  }

  [[nodiscard]] TimeoutError absence(StoreClient& store, std::string const& leader) const {
    constexpr std::size_t most_named = 16;
    std::vector<int> absent;
    for (int rank = 1; !leader.empty() && rank < launcher_.size && absent.size() < most_named;
         ++rank) {
      if (!store.has(seat(leader, rank))) absent.push_back(rank);
    }
    if (absent.empty()) absent.push_back(0);
    return TimeoutError(
        absent.size() == 1 ? "rank " : "ranks ", join(absent),
        absent.size() == most_named ? " and perhaps more" : "", " of ", launcher_.size,
        " never arrived, in ", describe_seconds(timeout_), ". ",
        server_ && server_->ran_out_of_files()
            ? "Raise `ulimit -n` for rank 0."
            : "Check that every rank started, with the same MASTER_ADDR and MASTER_PORT.");
  }

  Welcome lead(StoreClient& store, SecretMaker make_secret) {
    store.set(prefix_ + "leader", name_);
    std::vector<std::optional<Guest>> guests(static_cast<std::size_t>(launcher_.size));
    try {
      for (int rank = 1; rank < launcher_.size; ++rank) guests[rank] = await_guest(store, rank);
      require_no_double(store);
      return welcome(store, guests, make_secret);
    } catch (...) {
      Failure const failure = Failure::current().on_rank(0);
      ignoring_errors([&] { turn_away(store, failure); });
      throw;
    }
  }

  Guest await_guest(StoreClient& store, int rank) const {
    for (int round = 0;; pause(round)) {
      if (auto const text = store.find(seat(name_, rank))) {
        Guest guest = parse_guest(*text);
        if (guest.size == concat(launcher_.size)) return guest;
        throw MismatchError("ranks disagree on WORLD_SIZE: rank 0 has ", launcher_.size,
                            ", but rank ", rank, " has ", printable(guest.size),
                            ". Give every rank the same.");
      }
      require_no_double(store);
      if (is_past(deadline_)) throw absence(store, name_);
    }
  }

  void require_no_double(StoreClient& store) const {
    auto const text = store.find(prefix_ + name_ + "/double");
    if (!text) return;
    throw UsageError(
        "rank ", printable(parse_guest(*text).rank),
        " has arrived twice. Give each process its own RANK, and each job its own MASTER_PORT.");
  }

  Welcome welcome(StoreClient& store, std::vector<std::optional<Guest>> const& guests,
                  SecretMaker make_secret) const {
    std::string const own_host = concat(host_id());
    bool const is_one_host = std::ranges::all_of(
        guests, [&](auto const& guest) { return !guest || guest->host == own_host; });
    std::string const secret = make_secret(is_one_host);
    std::map<std::string, int> ranks_on{{own_host, 1}};
    for (std::optional<Guest> const& guest : guests) {
      if (!guest) continue;
      store.set(prefix_ + guest->name,
                to_string(Welcome{is_one_host, ranks_on[guest->host]++, secret}));
    }
    store.has(prefix_);  // its answer shows that the store has taken the replies
    return {is_one_host, 0, secret};
  }

  void turn_away(StoreClient& store, Failure const& failure) const {
    for (int rank = 0; rank < launcher_.size; ++rank) {
      auto const text = store.find(rank == 0 ? prefix_ + name_ + "/double" : seat(name_, rank));
      if (!text) continue;
      store.set(prefix_ + parse_guest(*text).name, refusal_of(failure));
    }
    store.has(prefix_);
  }

  Welcome follow(StoreClient& store) const {
    std::string leader;
    for (int round = 0;; pause(round)) {
      if (auto const reply = store.find(prefix_ + name_))
        return parse_welcome(*reply, launcher_.size);
      if (auto const latest = store.find(prefix_ + "leader"); latest && *latest != leader) {
        leader = *latest;
        bool const is_first = store.add(seat(leader, launcher_.rank) + "/claims", 1) == 1;
        store.set(is_first ? seat(leader, launcher_.rank) : prefix_ + leader + "/double",
                  to_string(Guest{name_, concat(launcher_.rank), concat(launcher_.size),
                                  concat(host_id())}));
      }
      if (is_past(deadline_)) throw absence(store, leader);
    }
  }

  Launcher launcher_;
  std::chrono::milliseconds timeout_;
  Deadline deadline_;
  std::string prefix_;
  std::string name_ = random_job_name();
  std::optional<StoreServer> server_;
};

}  // namespace shardlib::detail
