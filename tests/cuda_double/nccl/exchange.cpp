#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "cuda_double/nccl/exchange.hpp"
#include "cuda_double/nccl/reduce.hpp"

namespace cuda_double {
namespace {

void copy(std::span<std::byte const> source, std::byte* destination) {
  if (!source.empty()) std::memcpy(destination, source.data(), source.size());
}

/// Reduces elements [first, last) in the order of a ring that ends at `owner`.
void reduce_around_ring(Request const& request, std::vector<std::vector<std::byte>> const& from,
                        std::size_t first, std::size_t last, std::size_t owner) {
  Signature const& signature = request.signature;
  std::size_t const element = size_of(signature.type);
  auto const part = [&](std::size_t hop) {
    return std::span{from[(owner + 1 + hop) % from.size()]}.subspan(first * element,
                                                                    (last - first) * element);
  };
  std::vector<std::byte> partial(part(0).begin(), part(0).end());  // The output may be unaligned.
  for (std::size_t hop = 1; hop < from.size(); ++hop) {
    reduce_hop(partial.data(), part(hop).data(), last - first, signature.type, signature.op);
  }
  copy(partial, request.output.data() + first * element);
}

}  // namespace

std::span<std::byte> Exchange::Message::remainder(Signature& header) {
  if (moved >= sizeof header) return payload.subspan(moved - sizeof header);
  return std::as_writable_bytes(std::span{&header, 1}).subspan(moved);
}

Exchange::Exchange(std::shared_ptr<Communicator> communicator, Requests const& requests,
                   Memory& memory, bool stalled)
    : communicator_{std::move(communicator)}, memory_{&memory}, stalled_{stalled} {
  // Ranks need not agree on where a group's sends and receives stand among its collectives.
  auto const is_collective = [](Request const& request) {
    return request.signature.is_collective();
  };
  std::ranges::copy_if(requests, std::back_inserter(requests_), is_collective);
  std::ranges::remove_copy_if(requests, std::back_inserter(requests_), is_collective);
}

Progress Exchange::step() {
  if (communicator_->aborted()) return Progress::finished;
  if (stalled_ || communicator_->error() != ncclSuccess) return Progress::blocked;

  bool advanced = !begun_;
  if (!begun_) {
    if (!access_buffers()) return Progress::finished;
    begin();
  }
  // To exhaustion: on one rank exchanges are unordered, and must not share the channel.
  while (pump()) advanced = true;
  if (!all_delivered()) return advanced ? Progress::advanced : Progress::blocked;

  communicator_->in_mid_exchange = false;
  if (access_buffers()) finish();
  return Progress::finished;
}

bool Exchange::access_buffers() {
  return std::ranges::all_of(requests_, [&](Request const& request) {
    char const* const name = request.signature.name();
    return memory_->access(request.input.data(), request.input.size(), name) &&
           memory_->access(request.output.data(), request.output.size(), name);
  });
}

void Exchange::begin() {
  begun_ = true;
  communicator_->in_mid_exchange = true;
  outgoing_.resize(communicator_->ranks);
  incoming_.resize(communicator_->ranks);
  staging_.resize(requests_.size());
  for (std::size_t i = 0; i < requests_.size(); ++i) post(requests_[i], staging_[i]);

  for (Request const& request : requests_) poison(request.output.data(), request.output.size());
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    // In place, the input has just been poisoned too.
    copy(staging_[i].input, const_cast<std::byte*>(requests_[i].input.data()));
  }
}

void Exchange::post(Request const& request, Staging& staging) {
  int const rank = communicator_->rank;
  Fabric& fabric = *communicator_->fabric;
  Kind const kind = request.signature.kind;
  std::size_t const bytes = request.signature.bytes();
  Signature on_the_wire = request.signature;
  if (kind == Kind::receive) on_the_wire.kind = Kind::send;

  staging.input.assign(request.input.begin(), request.input.end());
  staging.from.resize(communicator_->ranks);
  for (int peer = 0; peer < communicator_->ranks; ++peer) {
    if (!request.signature.is_collective() && peer != request.peer) continue;
    if (kind != Kind::receive) {
      std::span payload{staging.input};
      if (kind == Kind::reduce_scatter) payload = payload.subspan(peer * bytes, bytes);
      outgoing_[peer].push_back({on_the_wire, payload, ++fabric.channel(rank, peer).sends_begun});
    }
    if (kind != Kind::send) {
      bool const has_data = kind != Kind::broadcast || peer == request.signature.root;
      staging.from[peer].resize(has_data ? bytes : 0);
      incoming_[peer].push_back(
          {on_the_wire, staging.from[peer], ++fabric.channel(peer, rank).receives_begun});
    }
  }
}

bool Exchange::pump() {
  bool advanced = false;
  for (int peer = 0; peer < communicator_->ranks; ++peer) {
    advanced |= pump_out(peer);
    advanced |= pump_in(peer);
  }
  return advanced && communicator_->error() == ncclSuccess;
}

bool Exchange::pump_out(int peer) {
  Channel& channel = communicator_->fabric->channel(communicator_->rank, peer);
  bool advanced = false;
  for (auto& queue = outgoing_[peer]; !queue.empty(); advanced = true) {
    Message& message = queue.front();
    if (message.complete()) {
      // NCCL promises no buffering, so a send ends only once its receive has begun.
      if (channel.receives_begun < message.number) break;
      queue.pop_front();
      continue;
    }
    std::size_t const moved = channel.push(message.remainder(message.signature));
    if (moved == 0) break;
    message.moved += moved;
  }
  return advanced;
}

bool Exchange::pump_in(int peer) {
  Channel& channel = communicator_->fabric->channel(peer, communicator_->rank);
  bool advanced = false;
  for (auto& queue = incoming_[peer]; !queue.empty(); advanced = true) {
    Message& message = queue.front();
    std::size_t const moved = channel.pop(message.remainder(message.signature_received));
    if (moved == 0) break;
    message.moved += moved;
    if (message.moved == sizeof(Signature) && message.signature_received != message.signature) {
      communicator_->fail_everywhere(concat(
          "ranks disagree: rank ", communicator_->rank, " expects ", message.signature.describe(),
          ", but rank ", peer, " called ", message.signature_received.describe()));
      break;
    }
    if (message.complete()) queue.pop_front();
  }
  return advanced;
}

bool Exchange::all_delivered() const {
  auto const empty = [](std::deque<Message> const& queue) { return queue.empty(); };
  return std::ranges::all_of(outgoing_, empty) && std::ranges::all_of(incoming_, empty);
}

void Exchange::finish() {
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    auto const input = requests_[i].input;
    if (input.empty() || std::memcmp(input.data(), staging_[i].input.data(), input.size()) == 0) {
      continue;
    }
    communicator_->fail_everywhere(concat("the input of ", requests_[i].signature.describe(),
                                          " changed while it ran; is a stream wait missing?"));
    return;
  }
  for (std::size_t i = 0; i < requests_.size(); ++i) write_output(requests_[i], staging_[i]);
}

void Exchange::write_output(Request const& request, Staging const& staging) const {
  std::size_t const count = request.signature.count;
  std::size_t const ranks = staging.from.size();
  if (request.signature.kind == Kind::reduce_scatter) {
    reduce_around_ring(request, staging.from, 0, count, communicator_->rank);
  } else if (request.signature.kind == Kind::all_reduce) {
    // Each chunk starts at another rank, so no caller can come to rely on rank order.
    for (std::size_t owner = 0; owner < ranks; ++owner) {
      reduce_around_ring(request, staging.from, count * owner / ranks, count * (owner + 1) / ranks,
                         owner);
    }
  } else {
    std::byte* next = request.output.data();
    for (Bytes const& part : staging.from) {
      copy(part, next);
      next += part.size();
    }
  }
}

}  // namespace cuda_double
