#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "cuda_double/nccl/communicator.hpp"
#include "cuda_double/nccl/request.hpp"

namespace cuda_double {

/// Carries out one lone call or one group, as NCCL's kernel would.
///
/// Every rank sends straight to every other. Outputs hold poison from the first step to the last,
/// and inputs must not change in between, so a race shows even while peers are late.
class Exchange {
 public:
  Exchange(std::shared_ptr<Communicator> communicator, Requests const& requests, Memory& memory,
           bool stalled);

  Progress step();

 private:
  using Bytes = std::vector<std::byte>;

  /// A signature and then a payload, on their way in or out.
  struct Message {
    Signature signature;
    std::span<std::byte> payload;
    std::uint64_t number = 0;  // In its channel.
    std::size_t moved = 0;
    Signature signature_received{};

    [[nodiscard]] bool complete() const { return moved == sizeof(Signature) + payload.size(); }
    std::span<std::byte> remainder(Signature& header);
  };

  /// The host's copy of a request's input, and what has come for it from each rank.
  struct Staging {
    Bytes input;
    std::vector<Bytes> from;
  };

  [[nodiscard]] bool access_buffers();
  void begin();
  void post(Request const& request, Staging& staging);
  bool pump();
  bool pump_out(int peer);
  bool pump_in(int peer);
  [[nodiscard]] bool all_delivered() const;
  void finish();
  void write_output(Request const& request, Staging const& staging) const;

  std::shared_ptr<Communicator> communicator_;
  Requests requests_;
  Memory* memory_;
  bool stalled_;
  bool begun_ = false;
  std::vector<Staging> staging_;
  std::vector<std::deque<Message>> outgoing_;  // By peer.
  std::vector<std::deque<Message>> incoming_;
};

}  // namespace cuda_double
