// Making, splitting and ending communicators.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "cuda_double/nccl/communicator.hpp"

using namespace cuda_double;

namespace {

static_assert(sizeof(FabricId) <= sizeof(ncclUniqueId));

std::size_t host_identity() {
  // Read once per process, as NCCL does.
  static std::size_t const identity = [] {
    char const* const name = std::getenv("NCCL_HOSTID");
    return std::hash<std::string_view>{}(name != nullptr ? name : "");
  }();
  return identity;
}

ncclResult_t refuse_shared_memory() {
  return refuse(ncclSystemError, "cannot create a System V shared memory segment");
}

ncclResult_t configure(Communicator& communicator, ncclConfig_t const* config) {
  if (config == nullptr) return ncclSuccess;
  ncclConfig_t const defaults = NCCL_CONFIG_INITIALIZER;
  if (config->magic != defaults.magic) {
    return refuse(ncclInvalidArgument, "start an ncclConfig_t from NCCL_CONFIG_INITIALIZER");
  }
  if (config->blocking != defaults.blocking && config->blocking != 0 && config->blocking != 1) {
    return refuse(ncclInvalidArgument, concat("config.blocking is ", config->blocking));
  }
  communicator.blocking = config->blocking != 0;
  return ncclSuccess;
}

ncclResult_t take_seat(Communicator& communicator, FabricId const& id) {
  communicator.fabric = Fabric::attach(id);
  if (!communicator.fabric) {
    return refuse(ncclSystemError, "the unique id is not valid, or its maker has gone");
  }
  Seat& seat = communicator.fabric->seats[communicator.rank];
  if (seat.claimed.exchange(true)) {
    return refuse(ncclInvalidUsage, concat("rank ", communicator.rank, " joined one id twice"));
  }
  seat.ranks = communicator.ranks;
  seat.device = communicator.device;
  seat.host = host_identity();
  seat.ready = true;
  return ncclSuccess;
}

ncclResult_t meet_peers(Communicator const& communicator) {
  auto const& seats = communicator.fabric->seats;
  for (int peer = 0; peer < communicator.ranks; ++peer) {
    if (!seats[peer].ready) return ncclInProgress;
    if (seats[peer].ranks == communicator.ranks) continue;
    return refuse(ncclInvalidUsage,
                  concat("rank ", communicator.rank, " expects ", communicator.ranks,
                         " ranks, but rank ", peer, " expects ", seats[peer].ranks));
  }
  // As in NCCL, only the ranks that share a device find out.
  Seat const& own = seats[communicator.rank];
  for (int peer = 0; peer < communicator.ranks; ++peer) {
    Seat const& other = seats[peer];
    if (&other == &own || other.host != own.host || other.device != own.device) continue;
    if (nccl().version >= NCCL_VERSION(2, 30, 0)) {
      return refuse(ncclInvalidUsage, "Multiple Ranks are using the same GPU/Partition.");
    }
    return refuse(ncclInvalidUsage, concat("Duplicate GPU detected : ranks ", communicator.rank,
                                           " and ", peer, " share device ", own.device));
  }
  return ncclSuccess;
}

/// One rank's way through a split: tell the others its color, then join those who share it.
class Split {
 public:
  Split(Communicator& parent, std::shared_ptr<Communicator> child, ncclComm_t* result)
      : parent_{&parent}, child_{std::move(child)}, result_{result} {}

  ncclResult_t announce(int color, int key) {
    offered_ = Fabric::create();
    if (!offered_) return refuse_shared_memory();
    round_ = ++parent_->splits;
    SplitOffer& offer = offer_of(parent_->rank);
    offer.color = color;
    offer.key = key;
    offer.fabric = offered_->id;
    offer.round = round_;
    return ncclSuccess;
  }

  ncclResult_t operator()() {
    if (!child_->fabric) {
      for (int rank = 0; rank < parent_->ranks; ++rank) {
        if (offer_of(rank).round != round_) return ncclInProgress;
      }
      if (offer_of(parent_->rank).color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
      if (auto const error = join_own_color(); error != ncclSuccess) return error;
    }
    ncclResult_t const state = meet_peers(*child_);
    if (state == ncclSuccess) *result_ = nccl().communicators.add(child_);
    return state;
  }

 private:
  SplitOffer& offer_of(int rank) { return parent_->fabric->seats[rank].splits[round_ % 2]; }

  ncclResult_t join_own_color() {
    std::vector<int> members;
    for (int rank = 0; rank < parent_->ranks; ++rank) {
      if (offer_of(rank).color == offer_of(parent_->rank).color) members.push_back(rank);
    }
    std::ranges::sort(members, {}, [&](int rank) { return std::pair{offer_of(rank).key, rank}; });
    child_->ranks = static_cast<int>(members.size());
    child_->rank = static_cast<int>(std::ranges::find(members, parent_->rank) - members.begin());
    return take_seat(*child_, offer_of(members.front()).fabric);
  }

  Communicator* parent_;  // It owns this job.
  std::shared_ptr<Communicator> child_;
  ncclComm_t* result_;
  std::shared_ptr<Fabric> offered_;
  std::uint64_t round_ = 0;
};

Job flush(Process& process, Communicator const& communicator) {
  return [&process, goal = communicator.unfinished()] {
    return process.scheduler.pursue(goal) ? ncclSuccess : ncclInProgress;
  };
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call("ncclGetUniqueId", [&](Process&) {
    if (id == nullptr) return refuse(ncclInvalidArgument, "ncclGetUniqueId was given no id");
    auto const fabric = Fabric::create();
    if (!fabric) return refuse_shared_memory();
    nccl().unjoined[fabric->id.segment] = fabric;
    *id = {};
    std::memcpy(id->internal, &fabric->id, sizeof fabric->id);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId unique_id, int rank,
                                    ncclConfig_t* config) {
  return nccl_call("ncclCommInitRank", [&](Process& process) {
    if (handle == nullptr) return refuse_handle("ncclCommInitRank");
    *handle = nullptr;
    if (process.device_count <= 0) return refuse(ncclUnhandledCudaError, "there is no device");
    if (rank < 0 || rank >= ranks || ranks > max_ranks) {
      return refuse(ncclInvalidArgument, concat("there can be no rank ", rank, " of ", ranks,
                                                " (the double takes up to ", max_ranks, ")"));
    }
    auto const communicator = std::make_shared<Communicator>();
    communicator->rank = rank;
    communicator->ranks = ranks;
    communicator->device = current_device();
    if (auto const error = configure(*communicator, config); error != ncclSuccess) return error;

    FabricId id{};
    std::memcpy(&id, unique_id.internal, sizeof id);
    if (auto const error = take_seat(*communicator, id); error != ncclSuccess) return error;
    nccl().unjoined.erase(id.segment);
    *handle = nccl().communicators.add(communicator);  // From here on, a failure needs an abort.
    return communicator->start(
        process, [self = communicator.get()] { return meet_peers(*self); }, "ncclCommInitRank");
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank) {
  if (handle != nullptr) *handle = nullptr;
  ncclResult_t const result = ncclCommInitRankConfig(handle, ranks, id, rank, nullptr);
  if (result != ncclSuccess && handle != nullptr) ncclCommAbort(std::exchange(*handle, nullptr));
  return result;
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* result,
                           ncclConfig_t* config) {
  return nccl_call("ncclCommSplit", handle, [&](Process& process, auto const& parent) {
    if (result == nullptr) return refuse_handle("ncclCommSplit");
    *result = nullptr;
    auto const child = std::make_shared<Communicator>();
    child->device = parent->device;
    child->blocking = parent->blocking;
    if (auto const error = configure(*child, config); error != ncclSuccess) return error;

    Split split{*parent, child, result};
    if (auto const error = split.announce(color, key); error != ncclSuccess) return error;
    ncclResult_t const state = parent->start(process, std::move(split), "ncclCommSplit");
    // NCCL 2.28 answers ncclSuccess while the split is still running. A caller must poll the
    // parent after either answer, so give both in turn.
    return state == ncclInProgress && parent->splits % 2 == 0 ? ncclSuccess : state;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  if (handle == nullptr) return ncclSuccess;
  return nccl_call("ncclCommFinalize", handle, [](Process& process, auto const& communicator) {
    if (std::exchange(communicator->finalized, true)) {
      return refuse(ncclInvalidArgument, "ncclCommFinalize was called twice");
    }
    return communicator->start(process, flush(process, *communicator), "ncclCommFinalize");
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (handle == nullptr) return ncclSuccess;
  Call const call;
  ncclResult_t const result =
      nccl_call("ncclCommDestroy", handle, [](Process& process, auto const& communicator) {
        communicator->blocking = true;  // NCCL's destroy blocks whatever the configuration.
        return communicator->start(process, flush(process, *communicator), "ncclCommDestroy");
      });
  nccl().communicators.remove(handle);  // It may not be used again, even after an error.
  if (call->prints_waits && nccl().communicators.begin() == nccl().communicators.end())
    std::fprintf(stderr, "host waits: %lld\n", static_cast<long long>(call->counters.host_waits));
  return result;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (handle == nullptr) return ncclSuccess;
  Call const call;
  auto const communicator = nccl().communicators.find(handle);
  if (!communicator) return refuse_handle("ncclCommAbort");
  communicator->abort();
  nccl().communicators.remove(handle);
  if (nccl().communicators.empty()) nccl().stalled = false;
  return ncclSuccess;
}
