#include <functional>

#include "cuda_double/engine/report.hpp"
#include "cuda_double/nccl/reduce.hpp"
#include "cuda_double/nccl/request.hpp"

namespace cuda_double {
namespace {

using Bytes = std::span<std::byte const>;

bool overlap(Bytes left, Bytes right) {
  return !left.empty() && !right.empty() && std::less{}(left.data(), right.data() + right.size()) &&
         std::less{}(right.data(), left.data() + left.size());
}

bool is_in_place(Request const& request, int rank) {
  std::size_t const own_slice = rank * request.signature.bytes();
  switch (request.signature.kind) {
    case Kind::all_gather:
      return request.input.data() == request.output.data() + own_slice;
    case Kind::reduce_scatter:
      return request.output.data() == request.input.data() + own_slice;
    default:
      return request.input.data() == request.output.data();
  }
}

bool is_with_self(Request const& request, Kind kind, int rank) {
  return request.signature.kind == kind && request.peer == rank;
}

/// Whether `writer` would race with another call of its group.
bool clobbers(Request const& writer, Request const& other, int rank) {
  bool const onto_itself = is_with_self(writer, Kind::receive, rank) &&
                           is_with_self(other, Kind::send, rank) &&
                           writer.output.data() == other.input.data();
  return overlap(writer.output, other.output) ||
         (overlap(writer.output, other.input) && !onto_itself);
}

}  // namespace

std::size_t Signature::bytes() const { return count * size_of(type); }

char const* Signature::name() const {
  constexpr char const* names[] = {"ncclAllGather", "ncclReduceScatter", "ncclAllReduce",
                                   "ncclBroadcast", "ncclSend",          "ncclRecv"};
  return names[static_cast<int>(kind)];
}

std::string Signature::describe() const {
  std::string text = concat(name(), " of ", count, " ", name_of(type));
  if (reduces()) text += op == ncclSum ? " (sum)" : op == ncclMax ? " (max)" : " (min)";
  if (kind == Kind::broadcast) text += concat(" from rank ", root);
  return text;
}

Request make_request(Signature const& signature, void const* input, void* output, int peer,
                     int rank, int ranks) {
  std::size_t input_bytes = signature.bytes();
  std::size_t output_bytes = signature.bytes();
  Kind const kind = signature.kind;
  if (kind == Kind::all_gather) output_bytes *= ranks;
  if (kind == Kind::reduce_scatter) input_bytes *= ranks;
  if (kind == Kind::send) output_bytes = 0;
  if (kind == Kind::receive || (kind == Kind::broadcast && rank != signature.root)) input_bytes = 0;
  return {.signature = signature,
          .peer = peer,
          .input = {static_cast<std::byte const*>(input), input_bytes},
          .output = {static_cast<std::byte*>(output), output_bytes}};
}

std::string check_arguments(Request const& request, int ranks) {
  Signature const& signature = request.signature;
  if (size_of(signature.type) == 0) return concat(signature.name(), " was given an unknown type");
  for (int const rank : {signature.root, request.peer}) {
    if (rank >= 0 && rank < ranks) continue;
    return concat(signature.name(), " names rank ", rank, " in a communicator of ", ranks);
  }
  if (signature.reduces() && !can_reduce(signature.type, signature.op)) {
    return concat(signature.name(), ": the double has only sum, max and min, and none for float8");
  }
  return {};
}

std::string check_buffers(Request const& request, int rank, int device, Memory& memory) {
  for (Bytes const buffer : {request.input, Bytes{request.output}}) {
    if (buffer.empty()) continue;
    Block const* const block = memory.find(buffer.data(), buffer.size());
    if (block != nullptr && block->on_device() && block->device == device) continue;
    return concat(request.signature.describe(), ": the ", buffer.size(), " bytes at ",
                  buffer.data(), " are not within one allocation on device ", device);
  }
  if (overlap(request.input, request.output) && !is_in_place(request, rank)) {
    return concat(request.signature.describe(), ": the buffers overlap, but are not in place");
  }
  return {};
}

std::string check_group(Requests const& group, int rank) {
  int unmatched_sends_to_self = 0;
  for (Request const& request : group) {
    if (is_with_self(request, Kind::send, rank)) ++unmatched_sends_to_self;
    if (is_with_self(request, Kind::receive, rank)) --unmatched_sends_to_self;
    for (Request const& other : group) {
      if (&other == &request || !clobbers(request, other, rank)) continue;
      return concat(request.signature.describe(), " writes to a buffer of ",
                    other.signature.describe(), " in the same group");
    }
  }
  if (unmatched_sends_to_self != 0) return "a send to self and its receive must share a group";
  return {};
}

}  // namespace cuda_double
