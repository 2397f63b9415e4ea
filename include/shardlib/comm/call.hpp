#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/kernels/fold.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace shardlib::detail {

enum class Operation : std::uint8_t {
  barrier,
  all_gather,
  reduce_scatter,
  all_reduce,
  broadcast,
  all_to_all,
  uneven_all_to_all,
  send,
  receive,
  allocate,
  split,
  host,
};

/// What a rank believes it is calling. Ranks compare these, and errors print them.
struct Call {
  using Label = std::array<char, 48>;

  Operation operation = Operation::barrier;
  DType dtype = DType::uint8;
  ReduceOp op = ReduceOp::sum;
  /// The dtype that a reduction travels in.
  DType wire = dtype;
  /// The root of a broadcast, or the other end of a send or receive.
  std::int32_t peer = 0;
  Index count = 0;
  /// What the call is for. A long label keeps its end, where the number of a layer is.
  Label label{};

  /// The library's own sends and receives have a label. Transports keep them apart from a user's,
  /// which may still be on its way.
  [[nodiscard]] bool is_users_message() const {
    return (operation == Operation::send || operation == Operation::receive) && label[0] == '\0';
  }

  static Label make_label(std::string_view text) {
    Label label{};
    text.remove_prefix(text.size() - std::min(text.size(), label.size() - 1));
    std::copy(text.begin(), text.end(), label.begin());
    return label;
  }

  friend bool operator==(Call const&, Call const&) = default;
};

/// A step of set-up, or an exchange of metadata, which errors call `what`.
Call host_call(std::string_view what, std::size_t bytes = 0, int root = 0);
std::string to_string(Call const& call);

/// The failure of two ranks whose `number`-th calls on a group differ.
Failure calls_differ(std::uint64_t number, int rank, Call const& call, int other_rank,
                     Call const& other_call);

/// A hash of every field, by which ranks compare calls without exchanging them.
std::uint64_t hash_of(Call const& call);
void require_timeout(std::chrono::milliseconds timeout);

/// A rank's last few calls, over all its groups. After a timeout every rank prints its own, and
/// reading them side by side shows where one went another way.
class CallHistory {
 public:
  /// Notes a call unless it equals the last, so that the steps of one call take one place.
  void note(Call const& call) {
    if (count_ == 0 || call != calls_[(count_ - 1) % calls_.size()])
      calls_[count_++ % calls_.size()] = call;
  }

  /// Prints the last calls to the standard error, once, and only after a timeout.
  void print_after(Failure const& failure, int rank);

 private:
  std::array<Call, 8> calls_{};
  std::size_t count_ = 0;
  bool has_printed_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/call.ipp>
#endif
