#pragma once

#include <shardlib/comm/host_channel.hpp>
#include <shardlib/comm/shm/transport.hpp>
#include <shardlib/device/host_memory.hpp>

#include <numeric>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY std::shared_ptr<ShmTransport> ShmTransport::world(std::shared_ptr<Job> const& job) {
  job->start();
  std::vector<int> everyone(static_cast<std::size_t>(job->settings().ranks));
  std::iota(everyone.begin(), everyone.end(), 0);
  return std::make_shared<ShmTransport>(job, std::move(everyone), job->rank());
}

SHARDLIB_BODY ShmTransport::ShmTransport(std::shared_ptr<Job> job, std::vector<int> members,
                                         int rank)
    : Transport{rank,
                static_cast<int>(members.size()),
                {job->settings().chunk_bytes, default_slot_bytes, page_bytes()}},
      job_{std::move(job)},
      members_{std::move(members)},
      control_{share(rounds_bytes() + Mailboxes::rank_bytes() * members_.size(),
                     {.operation = Operation::split})},
      regions_{rank, size()},
      rounds_{*job_, members_, rank, control_->data(), chunk_bytes(), regions_},
      mailboxes_{*job_, members_, rank, control_->data() + rounds_bytes(), chunk_bytes()} {
  auto const self = static_cast<std::size_t>(rank);
  std::size_t const own_bytes = rounds_bytes() / members_.size();
  // Past the counter, which peers may be watching already.
  prefault(control_->data() + self * own_bytes + line_bytes, own_bytes - line_bytes);
}

SHARDLIB_BODY ShmTransport::~ShmTransport() {
  if (std::uncaught_exceptions() == exceptions_at_start_)
    ignoring_errors([this] { rounds_.close(); });
}

SHARDLIB_BODY void ShmTransport::all_gather(Call const& call, Outgoing in, void* out,
                                            NativeStream /*stream*/) {
  copy_pieces(call, {&in, 1}, [&](std::size_t peer) {
    return Incoming{static_cast<std::byte*>(out) + peer * in.bytes, in.bytes};
  });
}

SHARDLIB_BODY void ShmTransport::broadcast(Call const& call, Incoming data,
                                           NativeStream /*stream*/) {
  Outgoing const piece{data.data, rank() == call.peer ? data.bytes : 0};
  copy_pieces(call, {&piece, 1}, [&](std::size_t peer) {
    return std::cmp_equal(peer, call.peer) ? data : Incoming{};
  });
}

SHARDLIB_BODY void ShmTransport::all_to_all(Call const& call, std::span<Outgoing const> sends,
                                            std::span<Incoming const> receives,
                                            NativeStream /*stream*/) {
  copy_pieces(call, sends, [&](std::size_t peer) { return receives[peer]; });
}

SHARDLIB_BODY void ShmTransport::send(Call const& call, Outgoing data, NativeStream /*stream*/) {
  mailboxes_.send(call, data);
}

SHARDLIB_BODY void ShmTransport::receive(Call const& call, Incoming data, NativeStream /*stream*/) {
  mailboxes_.receive(call, data);
}

SHARDLIB_BODY void ShmTransport::host_all_gather(Call const& call, Outgoing in, void* out) {
  all_gather(call, in, out, nullptr);
}

SHARDLIB_BODY void ShmTransport::host_broadcast(Call const& call, Incoming data) {
  broadcast(call, data, nullptr);
}

SHARDLIB_BODY Allocation ShmTransport::allocate(Call const& call) {
  rounds_.meet(call);
  if (call.count == 0) return nullptr;
  auto const bytes = static_cast<std::size_t>(call.count);
  if (bytes > unlimited / 2 / members_.size()) throw mapping_refused(bytes);
  return regions_.add(share(regions_.mapping_bytes(bytes), call), bytes);
}

SHARDLIB_BODY void ShmTransport::require_memory(std::string_view what, std::uint64_t bytes) {
  require_memory_of_hosts(host_of(*this), what, bytes);
}

SHARDLIB_BODY std::shared_ptr<Transport> ShmTransport::split(std::span<int const> members) {
  rounds_.meet({.operation = Operation::split});
  if (members.empty()) return nullptr;
  return std::make_shared<ShmTransport>(job_, renumbered(members, members_), rank_among(members));
}

SHARDLIB_BODY void ShmTransport::read_pieces(Call const& call, std::span<Outgoing const> pieces,
                                             Reader reader) {
  read(call, pieces, true, reader);
}

SHARDLIB_BODY void ShmTransport::read_snapshots(Call const& call, Outgoing piece, Reader reader) {
  read(call, {&piece, 1}, false, reader);
}

SHARDLIB_BODY void const* ShmTransport::all_buffers(void const* own) const {
  auto const location = regions_.locate({own, 0});
  return location ? regions_.address({location->region, 0}) : nullptr;
}

SHARDLIB_BODY std::shared_ptr<Mapping> ShmTransport::share(std::size_t bytes, Call const& call) {
  try {
    if (rank() == 0 && bytes >= huge_page_bytes) require_host_memory("shared memory", bytes);
    return job_->share(bytes, members_, call);
  } catch (Error const&) {
    job_->fail(Failure::current().on_rank(job_->rank()));
  }
}

SHARDLIB_BODY void ShmTransport::read(Call const& call, std::span<Outgoing const> pieces,
                                      bool may_expose, Reader reader) {
  rounds_.exchange(
      call, pieces, may_expose, [](std::size_t /*peer*/, std::size_t /*bytes*/) {},
      [&](std::size_t first, auto data, auto bytes) { reader(first, bytes[0], data.data()); });
}

}  // namespace shardlib::detail
