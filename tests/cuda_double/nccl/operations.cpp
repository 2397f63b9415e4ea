// Collectives, sends, receives and groups: from the call to the stream.

#include <algorithm>
#include <utility>
#include <vector>

#include "cuda_double/nccl/communicator.hpp"
#include "cuda_double/nccl/exchange.hpp"
#include "cuda_double/nccl/request.hpp"

using namespace cuda_double;

namespace {

/// The calls that a group makes on one communicator.
struct Batch {
  std::shared_ptr<Communicator> communicator;
  Requests requests{};
  bool stalled = false;

  /// On one rank, NCCL turns a collective into a plain copy on the caller's stream.
  [[nodiscard]] bool is_plain_copy() const {
    return communicator->ranks == 1 && std::ranges::all_of(requests, [](Request const& request) {
             return request.signature.is_collective();
           });
  }
};

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<Batch> batches{};
};

thread_local Group group;

double duration_of(Requests const& requests) {
  std::size_t sent = 0;
  std::size_t received = 0;
  for (Request const& request : requests) {
    sent += request.input.size();
    received += request.output.size();
  }
  return nccl().cost ? nccl().cost(std::max(sent, received)) : 0;
}

/// Queues a batch on its first stream, and joins its other streams before and after.
void enqueue(Process& process, Batch const& batch) {
  auto const& lead = batch.requests.front().stream;
  std::vector<std::shared_ptr<Stream>> others;
  for (Request const& request : batch.requests) {
    if (request.stream == lead || std::ranges::count(others, request.stream) != 0) continue;
    others.push_back(request.stream);
  }

  Mark predecessor = batch.communicator->latest();
  // A plain copy is not ordered after it. Its time still counts, so one rank can simulate many.
  if (batch.is_plain_copy()) predecessor.stream = nullptr;
  Marks after{predecessor};
  for (auto const& stream : others) after.push_back(process.scheduler.enqueue(stream, {}));

  ++process.counters.collectives;
  if (!batch.communicator->blocking) ++process.counters.nccl_threads;
  auto const exchange =
      std::make_shared<Exchange>(batch.communicator, batch.requests, process.memory, batch.stalled);
  Mark const end = process.scheduler.enqueue(lead, {.run = [exchange] { return exchange->step(); },
                                                    .after = std::move(after),
                                                    .seconds = duration_of(batch.requests)});
  batch.communicator->track(end);
  for (auto const& stream : others) process.scheduler.enqueue(stream, {.after = {end}});
}

ncclResult_t submit(Process& process, Batch const& batch) {
  Communicator& communicator = *batch.communicator;
  bool const connecting = !std::exchange(communicator.connected, true);
  bool const deferred = !communicator.blocking && (connecting || process.host_dice() % 3 == 0);
  Job job = [&process, batch] {
    enqueue(process, batch);
    return ncclSuccess;
  };
  return deferred ? communicator.start(process, std::move(job), "ncclGroupEnd") : job();
}

/// Closes one level of the group, and submits its calls if that was the outermost.
ncclResult_t leave_group(Process& process) {
  if (--group.depth > 0) return ncclSuccess;
  Group closed = std::exchange(group, {});
  if (closed.error != ncclSuccess) return closed.error;
  for (Batch const& batch : closed.batches) {
    std::string const problem = check_group(batch.requests, batch.communicator->rank);
    if (!problem.empty()) return batch.communicator->fail(refuse(ncclInvalidUsage, problem));
  }

  // An order that every rank shares, whichever communicator it named first.
  std::ranges::sort(closed.batches, {},
                    [](Batch const& batch) { return batch.communicator->fabric->id.segment; });
  ncclResult_t result = ncclSuccess;
  for (Batch const& batch : closed.batches) {
    if (submit(process, batch) == ncclInProgress) result = ncclInProgress;
  }
  return result;
}

ncclResult_t add_to_group(Process& process, std::shared_ptr<Communicator> const& communicator,
                          Request request) {
  char const* const name = request.signature.name();
  if (auto const error = injected_failure(name); error != ncclSuccess) return error;
  if (auto const error = communicator->require_ready(name); error != ncclSuccess) return error;
  if (communicator->finalized) {
    return refuse(ncclInvalidUsage, concat(name, " came after ncclCommFinalize"));
  }
  if (auto const problem = check_arguments(request, communicator->ranks); !problem.empty()) {
    return refuse(ncclInvalidArgument, problem);
  }
  if (request.signature.is_collective() && request.signature.count == 0) return ncclSuccess;
  if (!request.stream || !request.stream->belongs_to(communicator->device)) {
    return refuse(ncclUnhandledCudaError,
                  concat(name, " needs a live stream of device ", communicator->device));
  }
  auto const problem =
      check_buffers(request, communicator->rank, communicator->device, process.memory);
  if (!problem.empty()) return communicator->fail(refuse(ncclInvalidArgument, problem));

  auto batch = std::ranges::find(group.batches, communicator, &Batch::communicator);
  if (batch == group.batches.end()) batch = group.batches.insert(batch, {communicator});
  batch->requests.push_back(std::move(request));
  batch->stalled = nccl().stalled;
  return ncclSuccess;
}

/// A lone call is a group of one.
ncclResult_t issue(Signature const& signature, void const* input, void* output, int peer,
                   ncclComm_t handle, cudaStream_t stream) {
  Call const call;
  ++group.depth;
  ncclResult_t error = ncclSuccess;
  if (auto const communicator = nccl().communicators.find(handle)) {
    Request request =
        make_request(signature, input, output, peer, communicator->rank, communicator->ranks);
    request.stream = call->find_stream(stream);
    error = add_to_group(*call, communicator, std::move(request));
    if (!communicator->blocking) communicator->fail(error);
  } else {
    error = refuse_handle(signature.name());
  }
  if (error != ncclSuccess) group.error = error;
  ncclResult_t const submitted = leave_group(*call);
  return error != ncclSuccess ? error : submitted;
}

}  // namespace

ncclResult_t ncclGroupStart() {
  return nccl_call("ncclGroupStart", [](Process&) {
    ++group.depth;
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupEnd() {
  Call const call;
  if (group.depth == 0) return refuse(ncclInvalidUsage, "ncclGroupEnd came without a start");
  ncclResult_t const injected = injected_failure("ncclGroupEnd");
  if (injected != ncclSuccess) group.error = injected;
  ncclResult_t const submitted = leave_group(*call);
  return injected != ncclSuccess ? injected : submitted;
}

ncclResult_t ncclAllGather(void const* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue({Kind::all_gather, count, type}, input, output, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(void const* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return issue({Kind::reduce_scatter, count, type, op}, input, output, 0, comm, stream);
}

ncclResult_t ncclAllReduce(void const* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return issue({Kind::all_reduce, count, type, op}, input, output, 0, comm, stream);
}

ncclResult_t ncclBroadcast(void const* input, void* output, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return issue({Kind::broadcast, count, type, ncclSum, root}, input, output, 0, comm, stream);
}

ncclResult_t ncclSend(void const* input, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return issue({Kind::send, count, type}, input, nullptr, peer, comm, stream);
}

ncclResult_t ncclRecv(void* output, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return issue({Kind::receive, count, type}, nullptr, output, peer, comm, stream);
}
