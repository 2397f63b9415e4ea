#pragma once

#include <shardlib/comm/host_channel.hpp>
#include <shardlib/comm/shm/job.hpp>
#include <shardlib/comm/shm/mailboxes.hpp>
#include <shardlib/comm/shm/regions.hpp>
#include <shardlib/comm/shm/rounds.hpp>
#include <shardlib/comm/transport.hpp>
#include <shardlib/device/cpu.hpp>
#include <shardlib/device/host_memory.hpp>

#include <cstring>
#include <exception>
#include <memory>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// The transport for threads or processes on one host. See Note [Rounds].
class ShmTransport final : public Transport, private PeerMemory {
 public:
  /// Collective. The group of all ranks of a job.
  static std::shared_ptr<ShmTransport> world(std::shared_ptr<Job> const& job) {
    job->start();
    std::vector<int> everyone(static_cast<std::size_t>(job->settings().ranks));
    std::iota(everyone.begin(), everyone.end(), 0);
    return std::make_shared<ShmTransport>(job, std::move(everyone), job->rank());
  }

  /// Collective over `members`, which are ranks of the job and have just met.
  ShmTransport(std::shared_ptr<Job> job, std::vector<int> members, int rank)
      : Transport{rank,
                  static_cast<int>(members.size()),
                  {job->settings().chunk_bytes, default_slot_bytes, page_bytes()}},
        job_{std::move(job)},
        members_{std::move(members)},
        control_{share(rounds_bytes() + 2 * mailbox_bytes(), {.operation = Operation::split})},
        regions_{rank, size()},
        rounds_{*job_, members_, rank, control_->data(), chunk_bytes(), regions_},
        users_mail_{*job_, members_, rank, control_->data() + rounds_bytes(), chunk_bytes()},
        own_mail_{*job_, members_, rank, control_->data() + rounds_bytes() + mailbox_bytes(),
                  chunk_bytes()} {
    auto const self = static_cast<std::size_t>(rank);
    std::size_t const own_bytes = rounds_bytes() / members_.size();
    // Prefaulting writes zeros, so it skips the counter, which peers may be watching already.
    prefault(control_->data() + self * own_bytes + line_bytes, own_bytes - line_bytes);
  }

  ~ShmTransport() override {
    if (std::uncaught_exceptions() == exceptions_at_start_)
      ignoring_errors([this] { rounds_.close(); });
  }

  void barrier(Call const& call, NativeStream /*stream*/) override { rounds_.meet(call); }
  void imply(Call const& call) override { rounds_.imply(call); }

  void all_gather(Call const& call, Outgoing in, void* out, NativeStream /*stream*/) override {
    copy_pieces(call, {&in, 1}, [&](std::size_t peer) {
      return Incoming{static_cast<std::byte*>(out) + peer * in.bytes, in.bytes};
    });
  }

  void broadcast(Call const& call, Incoming data, NativeStream /*stream*/) override {
    Outgoing const piece{data.data, rank() == call.peer ? data.bytes : 0};
    copy_pieces(call, {&piece, 1}, [&](std::size_t peer) {
      return std::cmp_equal(peer, call.peer) ? data : Incoming{};
    });
  }

  void all_to_all(Call const& call, std::span<Outgoing const> sends,
                  std::span<Incoming const> receives, NativeStream /*stream*/) override {
    copy_pieces(call, sends, [&](std::size_t peer) { return receives[peer]; });
  }

  void exchange(PairedCalls const& calls, Outgoing out, Incoming in,
                NativeStream /*stream*/) override {
    auto const* unsent = static_cast<std::byte const*>(out.data);
    auto* unfilled = static_cast<std::byte*>(in.data);
    (calls.named().is_users_message() ? users_mail_ : own_mail_)
        .exchange(
            calls,
            [&](std::byte* letter, std::size_t bytes) {
              std::memcpy(letter, std::exchange(unsent, unsent + bytes), bytes);
            },
            [&](std::byte const* letter, std::size_t bytes) {
              std::memcpy(std::exchange(unfilled, unfilled + bytes), letter, bytes);
            });
  }

  void host_all_gather(Call const& call, Outgoing in, void* out) override {
    all_gather(call, in, out, nullptr);
  }

  void host_broadcast(Call const& call, Incoming data) override { broadcast(call, data, nullptr); }

  void synchronize(NativeStream /*stream*/) override { job_->raise_if_failed(); }

  Allocation allocate(Call const& call) override {
    rounds_.meet(call);
    if (call.count == 0) return nullptr;
    auto const bytes = static_cast<std::size_t>(call.count);
    if (bytes > unlimited / 2 / members_.size()) throw mapping_refused(bytes);
    return regions_.add(share(regions_.mapping_bytes(bytes), call), bytes);
  }

  void require_memory(std::string_view what, std::uint64_t bytes) override {
    require_memory_of_hosts(host_of(*this), what, bytes);
  }

  std::shared_ptr<Transport> split(std::span<int const> members) override {
    rounds_.meet({.operation = Operation::split});
    if (members.empty()) return nullptr;
    return std::make_shared<ShmTransport>(job_, renumbered(members, members_), rank_among(members));
  }

  void announce(Failure const& failure) override { job_->board().report(failure); }
  void look_for_failures() override { job_->look_for_failures(); }

  PeerMemory* peer_memory() override { return job_->settings().zero_copy ? this : nullptr; }

 private:
  /// At this size a rank's two slots, and what it reads from its peers', stay in its L2 cache.
  static constexpr std::size_t default_slot_bytes = 256 << 10;

  void read_pieces(Call const& call, std::span<Outgoing const> pieces, Reader reader) override {
    read(call, pieces, true, reader);
  }

  void read_snapshots(Call const& call, Outgoing piece, Reader reader) override {
    read(call, {&piece, 1}, false, reader);
  }

  void exchange_in_place(PairedCalls const& calls, Window pack, Window unpack) override {
    own_mail_.exchange(calls, pack, unpack);
  }

  bool visit_in_place(Call const& call, Incoming own, Visitor visit) override {
    // An empty array has an offset but no region, and one in other memory has neither.
    Regions::Location const location =
        own.bytes == 0 ? Regions::Location{0, 1}
                       : regions_.locate({own.data, own.bytes}).value_or(Regions::Location{});
    all_gather(call, {&location, sizeof(location)}, locations_.data(), nullptr);
    for (std::size_t peer = 0; peer < members_.size(); ++peer) {
      auto const [region, offset] = locations_[peer];
      if (region == 0 && offset == 0) return false;
      addresses_[peer] = region == 0 ? nullptr : regions_.address(locations_[peer]);
    }
    visit(addresses_);
    rounds_.meet(call);
    return true;
  }

  [[nodiscard]] void const* all_buffers(void const* own) const override {
    auto const location = regions_.locate({own, 0});
    return location ? regions_.address({location->region, 0}) : nullptr;
  }

  [[nodiscard]] std::size_t rounds_bytes() const {
    return Rounds::rank_bytes(members_.size(), chunk_bytes()) * members_.size();
  }

  [[nodiscard]] std::size_t mailbox_bytes() const {
    return Mailboxes::rank_bytes() * members_.size();
  }

  /// A failure here ends the job, because the other ranks are already waiting for the memory.
  std::shared_ptr<Mapping> share(std::size_t bytes, Call const& call) {
    try {
      if (rank() == 0 && bytes >= huge_page_bytes) require_host_memory("shared memory", bytes);
      return job_->share(bytes, members_, call);
    } catch (Error const&) {
      job_->fail(Failure::current().on_rank(job_->rank()));
    }
  }

  void read(Call const& call, std::span<Outgoing const> pieces, bool may_expose, Reader reader) {
    rounds_.exchange(
        call, pieces, may_expose, [](std::size_t /*peer*/, std::size_t /*bytes*/) {},
        [&](std::size_t first, auto data, auto bytes) { reader(first, bytes[0], data.data()); });
  }

  /// Copies each rank's piece to `place_of(rank)`.
  template <class PlaceOf>
  void copy_pieces(Call const& call, std::span<Outgoing const> pieces, PlaceOf place_of) {
    auto const check = [&](std::size_t peer, std::size_t bytes) {
      if (bytes == place_of(peer).bytes) return;
      job_->fail({ErrorKind::mismatch,
                  concat("ranks disagree in ", call, ": rank ", members_[peer], " sends ",
                         bytes / size_of(call.dtype), " elements to rank ", job_->rank(),
                         ", which expects ", place_of(peer).bytes / size_of(call.dtype),
                         ". Exchange the counts first.")});
    };
    auto const copy = [&](std::size_t first, auto data, auto bytes) {
      // Each rank starts with itself, so that no rank's memory is read by all at once.
      for (std::size_t i = 0; i < data.size(); ++i) {
        std::size_t const peer = (static_cast<std::size_t>(rank()) + i) % data.size();
        if (bytes[peer] == 0) continue;
        Cpu::copy(static_cast<std::byte*>(place_of(peer).data) + first, data[peer], bytes[peer],
                  {});
      }
    };
    rounds_.exchange(call, pieces, job_->settings().zero_copy, check, copy);
  }

  std::shared_ptr<Job> job_;
  std::vector<int> members_;
  std::shared_ptr<Mapping> control_;
  Regions regions_;
  Rounds rounds_;
  Mailboxes users_mail_;
  Mailboxes own_mail_;
  /// An entry for each rank, kept so that a visit allocates nothing.
  std::vector<Regions::Location> locations_{members_.size()};
  std::vector<std::byte*> addresses_{members_.size()};
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace shardlib::detail
