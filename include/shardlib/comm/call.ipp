#pragma once

#include <shardlib/comm/call.hpp>
#include <shardlib/core/hash.hpp>

#include <cstdio>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY Call host_call(std::string_view what, std::size_t bytes, int root) {
  return {.operation = Operation::host,
          .peer = root,
          .count = static_cast<Index>(bytes),
          .label = Call::make_label(what)};
}

SHARDLIB_BODY SHARDLIB_NOINLINE std::string to_string(Call const& call) {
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

SHARDLIB_BODY Failure calls_differ(std::uint64_t number, int rank, Call const& call, int other_rank,
                                   Call const& other_call) {
  return {ErrorKind::mismatch,
          concat("ranks disagree at call ", number, " of their group: rank ", rank, " called ",
                 call, ", but rank ", other_rank, " called ", other_call,
                 ". Every rank must make the same calls in the same order.")};
}

SHARDLIB_BODY std::uint64_t hash_of(Call const& call) {
  std::uint64_t hash = hash_text(call.label.data());
  for (Index const field :
       {static_cast<Index>(call.operation), static_cast<Index>(call.dtype),
        static_cast<Index>(call.op), static_cast<Index>(call.wire), Index{call.peer}, call.count}) {
    hash = mix(hash, static_cast<std::uint64_t>(field));
  }
  return hash;
}

SHARDLIB_BODY void require_timeout(std::chrono::milliseconds timeout) {
  if (timeout.count() > 0) return;
  throw UsageError("the timeout is ", describe_seconds(timeout), ". Use one above zero.");
}

SHARDLIB_BODY SHARDLIB_NOINLINE void CallHistory::print_after(Failure const& failure, int rank) {
  if (failure.kind != ErrorKind::timeout || count_ == 0 || std::exchange(has_printed_, true))
    return;
  std::string text = concat("shardlib: the last calls of rank ", rank, ", the newest last:\n");
  for (std::size_t i = count_ - std::min(count_, calls_.size()); i < count_; ++i) {
    text += concat("  rank ", rank, ": ", calls_[i % calls_.size()], '\n');
  }
  std::fputs(text.c_str(), stderr);
}

}  // namespace shardlib::detail
