#pragma once

#include <shardlib/comm/connect.hpp>
#include <shardlib/comm/custom.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/comm/threads.hpp>
#include <shardlib/interop/c/group_options.hpp>

#include <vector>

// What the C interface needs of a placement. on_cuda.cuh has the same names.

namespace shardlib::detail::c {

using Place = Cpu;
/// Where offloaded shards lie.
using HostPlace = Cpu;

/// The group's own stream, which has its threads.
class CallStream {
 public:
  CallStream(Group<> const& group, void* /*stream*/) : stream_{group.stream()} {}
  [[nodiscard]] Cpu::StreamRef get() const { return stream_; }

 private:
  Cpu::StreamRef stream_;
};

inline Group<> threaded(Group<> const& group, int threads) { return with_threads(group, threads); }

inline void launch_ranks(int ranks, shardlib_group_options const* options,
                         Callback<void(Group<>&)> body) {
  launch(ranks, group_options<LaunchOptions>(options), body);
}

inline Group<> connect_ranks(shardlib_group_options const* options) {
  if (or_zeros(options).zero_copy == SHARDLIB_OFF) {
    throw UsageError(
        "only shardlib_launch can turn zero_copy off. Set the model's copying_gather.");
  }
  return shardlib::connect(group_options<ConnectOptions>(options));
}

inline Group<> borrow_ranks([[maybe_unused]] void* communicator,
                            [[maybe_unused]] shardlib_group_options const* options) {
#ifdef SHARDLIB_WITH_MPI
  return borrow_mpi(*static_cast<MPI_Comm*>(communicator), group_options<MpiOptions>(options));
#else
  throw UsageError("the C interface was built without MPI. Link its file with shardlib::mpi.");
#endif
}

inline Group<> ranks_over(shardlib_transport const& transport,
                          shardlib_group_options const* options) {
  required(understood(transport, "transport").exchange, "transport.exchange");
  auto exchange = [transport, all = std::vector<shardlib_message>{}](
                      std::span<Message const> sends, std::span<Message const> receives,
                      std::chrono::milliseconds timeout) mutable {
    all.clear();
    for (std::span const messages : {sends, receives}) {
      for (Message const& each : messages) all.push_back({each.peer, each.data, each.bytes});
    }
    int const status =
        transport.exchange(transport.context, all.data(), sends.size(), all.data() + sends.size(),
                           receives.size(), timeout.count());
    if (status == SHARDLIB_ERROR_TIMEOUT) {
      throw TimeoutError("a rank did not answer in ", describe_seconds(timeout),
                         ". See the other ranks' output.");
    }
    if (status != 0) throw TransportError("its exchange returned ", status, '.');
  };
  return custom_group(transport.rank, transport.size, std::move(exchange),
                      group_options<CustomOptions>(options));
}

}  // namespace shardlib::detail::c
