#pragma once

#include <shardlib/comm/launcher.hpp>
#include <shardlib/comm/shm/process_job.hpp>
#include <shardlib/comm/start_up/messages.hpp>
#include <shardlib/comm/start_up/store_client.hpp>
#include <shardlib/comm/start_up/store_server.hpp>

#include <chrono>
#include <optional>
#include <string>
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
  Meeting(Launcher launcher, std::chrono::milliseconds timeout);

  /// Collective. A failure that rank 0 sees is thrown on every rank that has arrived.
  Welcome attend(SecretMaker make_secret);

 private:
  [[nodiscard]] bool is_known_local() const { return launcher_.local_size == launcher_.size; }

  /// On the named address alone, unless other hosts could not reach that. `host` becomes where rank
  /// 0 itself should connect.
  Descriptor listen(std::string& host) const;
  [[nodiscard]] std::string seat(std::string const& leader, int rank) const;

  /// Keeps a large job from swamping the store.
  void pause(int& round) const;
  [[nodiscard]] TimeoutError absence(StoreClient& store, std::string const& leader) const;
  Welcome lead(StoreClient& store, SecretMaker make_secret);
  Guest await_guest(StoreClient& store, int rank) const;
  void require_no_double(StoreClient& store) const;
  Welcome welcome(StoreClient& store, std::vector<std::optional<Guest>> const& guests,
                  SecretMaker make_secret) const;
  void turn_away(StoreClient& store, Failure const& failure) const;
  Welcome follow(StoreClient& store) const;

  Launcher launcher_;
  std::chrono::milliseconds timeout_;
  Deadline deadline_;
  std::string prefix_;
  std::string name_ = random_job_name();
  std::optional<StoreServer> server_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/start_up/meeting.ipp>
#endif
