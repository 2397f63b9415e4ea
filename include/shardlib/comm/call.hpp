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

  static Label make_label(std::string_view text) {
    Label label{};
    text.remove_prefix(text.size() - std::min(text.size(), label.size() - 1));
    std::copy(text.begin(), text.end(), label.begin());
    return label;
  }

  friend bool operator==(Call const&, Call const&) = default;
};

/// A step of set-up, or an exchange of metadata, which errors call `what`.
inline Call host_call(std::string_view what, std::size_t bytes = 0, int root = 0) {
  return {.operation = Operation::host,
          .peer = root,
          .count = static_cast<Index>(bytes),
          .label = Call::make_label(what)};
}

SHARDLIB_NOINLINE inline std::string to_string(Call const& call) {
  constexpr std::array op_names{"sum", "max", "min"};
  std::string label{call.label.data()};
  std::string const data = concat(call.count, " x ", call.dtype);
  std::string const reduction = concat(data, ", ", op_names.at(static_cast<std::size_t>(call.op)),
                                       call.wire == call.dtype ? "" : concat(" in ", call.wire));
  std::string text;
  // clang-format off
  switch (call.operation) {
    case Operation::barrier:           text = "barrier"; break;
    case Operation::all_gather:        text = concat("all_gather(", data, ')'); break;
    case Operation::reduce_scatter:    text = concat("reduce_scatter(", reduction, ')'); break;
    case Operation::all_reduce:        text = concat("all_reduce(", reduction, ')'); break;
    case Operation::broadcast:         text = concat("broadcast(", data, ", root ", call.peer, ')'); break;
    case Operation::all_to_all:        text = concat("all_to_all(", data, ')'); break;
    case Operation::uneven_all_to_all: text = concat("all_to_all(uneven ", call.dtype, ')'); break;
    case Operation::send:              text = concat("send(", data, ", to ", call.peer, ')'); break;
    case Operation::receive:           text = concat("receive(", data, ", from ", call.peer, ')'); break;
    case Operation::allocate:          text = concat("allocate(", call.count, " bytes)"); break;
    case Operation::split:             text = "split"; break;
    case Operation::host:              return label;
  }
  // clang-format on
  return label.empty() ? text : concat(text, " for ", quote(label));
}

/// The failure of two ranks whose `number`-th calls on a group differ.
inline Failure calls_differ(std::uint64_t number, int rank, Call const& call, int other_rank,
                            Call const& other_call) {
  return {ErrorKind::mismatch,
          concat("ranks disagree at call ", number, " of their group: rank ", rank, " called ",
                 call, ", but rank ", other_rank, " called ", other_call,
                 ". Every rank must make the same calls in the same order.")};
}

/// The same, given every rank's call, if any differs from rank 0's.
inline std::optional<Failure> first_difference(std::uint64_t number, std::span<Call const> calls) {
  for (std::size_t rank = 1; rank < calls.size(); ++rank) {
    if (calls[rank] != calls[0])
      return calls_differ(number, 0, calls[0], static_cast<int>(rank), calls[rank]);
  }
  return std::nullopt;
}

inline void require_timeout(std::chrono::milliseconds timeout) {
  if (timeout.count() > 0) return;
  throw UsageError("the timeout is ", describe_seconds(timeout), ". Use one above zero.");
}

}  // namespace shardlib::detail
