#pragma once

#include <shardlib/comm/host_channel.hpp>
#include <shardlib/comm/message_transport.hpp>
#include <shardlib/device/cpu.hpp>

namespace shardlib::detail {

SHARDLIB_BODY MessageTransport::MessageTransport(int rank, int size, Settings settings)
    : Transport{rank, size, {settings.chunk_bytes, staged_bytes, 64 << 10}},
      settings_{std::move(settings)},
      calls_{detail::allocate(settings_.staging,
                              sizeof(SignedCall) * static_cast<std::size_t>(size), nullptr)} {}

SHARDLIB_BODY void MessageTransport::barrier(Call const& call, NativeStream /*stream*/) {
  compare(call);
}

SHARDLIB_BODY void MessageTransport::all_gather(Call const& call, Outgoing in, void* out,
                                                NativeStream /*stream*/) {
  check(call);
  gather(call, in, out);
}

SHARDLIB_BODY void MessageTransport::broadcast(Call const& call, Incoming data,
                                               NativeStream /*stream*/) {
  check(call);
  spread(call, data);
}

SHARDLIB_BODY void MessageTransport::all_to_all(Call const& call, std::span<Outgoing const> sends,
                                                std::span<Incoming const> receives,
                                                NativeStream /*stream*/) {
  check(call);
  note_counts(sends, receives);
  with_each_peer(
      call, [&](int peer) { return sends[peer]; }, [&](int peer) { return receives[peer]; });
}

SHARDLIB_BODY void MessageTransport::exchange(PairedCalls const& calls, Outgoing out, Incoming in,
                                              NativeStream /*stream*/) {
  if (calls.receives()) post_receive(calls.receive, in, calls.receive.peer);
  if (calls.sends()) post_send(calls.send, out, calls.send.peer);
  wait(calls.named());
}

SHARDLIB_BODY void MessageTransport::host_all_gather(Call const& call, Outgoing in, void* out) {
  compare(call);
  std::size_t const bytes = in.bytes * static_cast<std::size_t>(size());
  Allocation const staged = detail::allocate(settings_.staging, bytes, nullptr);
  void* const own =
      static_cast<std::byte*>(staged.get()) + in.bytes * static_cast<std::size_t>(rank());
  Cpu::copy(own, in.data, in.bytes, {});
  gather(call, {own, in.bytes}, staged.get());
  Cpu::copy(out, staged.get(), bytes, {});
}

SHARDLIB_BODY void MessageTransport::host_broadcast(Call const& call, Incoming data) {
  compare(call);
  Allocation const staged = detail::allocate(settings_.staging, data.bytes, nullptr);
  Cpu::copy(staged.get(), data.data, data.bytes, {});
  spread(call, {staged.get(), data.bytes});
  Cpu::copy(data.data, staged.get(), data.bytes, {});
}

SHARDLIB_BODY Allocation MessageTransport::allocate(Call const& call) {
  compare(call);
  Allocation memory;
  host_of(*this).together("an allocation", [&] {
    memory = detail::allocate(settings_.allocator, static_cast<std::size_t>(call.count), nullptr);
  });
  return memory;
}

SHARDLIB_BODY void MessageTransport::require_memory(std::string_view what, std::uint64_t bytes) {
  require_memory_of_hosts(host_of(*this), what, bytes);
}

SHARDLIB_BODY void MessageTransport::gather(Call const& call, Outgoing in, void* out) {
  auto const place_of = [&](std::size_t peer) {
    return Incoming{static_cast<std::byte*>(out) + peer * in.bytes, in.bytes};
  };
  with_each_peer(call, [&](int /*peer*/) { return in; }, place_of);
}

SHARDLIB_BODY void MessageTransport::spread(Call const& call, Incoming data) {
  with_each_peer(
      call, [&](int /*peer*/) { return Outgoing{data.data, rank() == call.peer ? data.bytes : 0}; },
      [&](int peer) { return peer == call.peer ? data : Incoming{}; });
}

SHARDLIB_BODY void MessageTransport::check(Call const& call) {
  if (settings_.check_calls) compare(call);
  lineage().note(call);
}

SHARDLIB_BODY void MessageTransport::compare(Call const& call) {
  synchronize(nullptr);
  std::span const calls{static_cast<SignedCall*>(calls_.get()), static_cast<std::size_t>(size())};
  auto const tell_all = [&](Outgoing own, void* all) { gather(call, own, all); };
  if (auto const failure = compare_calls(call, calls, tell_all)) fail(*failure);
}

SHARDLIB_BODY void MessageTransport::with_each_peer(Call const& call,
                                                    Callback<Outgoing(int)> send_to,
                                                    Callback<Incoming(int)> receive_from) {
  // Each rank starts with its neighbour, so that no rank is sent to by all at once.
  for (int step = 1; step < size(); ++step) {
    int const peer = (rank() + size() - step) % size();
    post_receive(call, receive_from(peer), peer);
  }
  for (int step = 1; step < size(); ++step) {
    int const peer = (rank() + step) % size();
    post_send(call, send_to(peer), peer);
  }
  Cpu::copy(receive_from(rank()).data, send_to(rank()).data, send_to(rank()).bytes, {});
  wait(call);
}

}  // namespace shardlib::detail
