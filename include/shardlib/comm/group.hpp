#pragma once

#include <shardlib/comm/arguments.hpp>
#include <shardlib/comm/group_state.hpp>
#include <shardlib/comm/host_channel.hpp>
#include <shardlib/comm/native.hpp>
#include <shardlib/comm/ordered.hpp>
#include <shardlib/core/access.hpp>
#include <shardlib/device/buffer.hpp>
#include <shardlib/device/cpu.hpp>

#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

namespace shardlib {

/// `Ordered` on CPUs and `Native` on GPUs.
template <class Place>
using DefaultAlgorithm = std::conditional_t<Place::memory == Memory::device, Native, Ordered>;

/// How `reduce_scatter` and `all_reduce` are carried out.
template <class A, class Group>
concept ReductionAlgorithm =
    requires(Group const& group, Reduction<float, float, float> reduction) {
      A::reduce_scatter(group, reduction, group.stream());
      A::all_reduce(group, reduction, group.stream());
    };

template <class Place>
class Group;

namespace detail {

/// Call it in a `catch`. It tells the other ranks why this one failed, and not only that it did.
template <class Place>
void announce_current_failure(Group<Place> const& group) {
  state_of(group).transport->announce(
      Failure::current().on_rank(group.lineage().job_rank(group.rank())));
}

/// Collective. The ranks of this one's new group, in their new order.
std::vector<int> members_of_split(HostChannel const& host, int color, int key);

}  // namespace detail

/// Ranks that communicate. It is a cheap handle: copies are the same group. Get one from `launch`,
/// `connect` or the like.
///
/// Every rank makes the same collective calls in the same order, from one thread at a time. A call
/// takes anything with `data()` and `size()` in the placement's memory, which must stay valid until
/// `stream` has passed the call. A bad argument throws before anything is queued. After a mismatch,
/// a timeout or the failure of a rank, every later call throws that same error.
///
/// The calls that take a stream are ordered on it and, but for `synchronize`, `send`, `receive`
/// and `exchange`, are collective. On CPUs they return when done, and the stream may be left out.
/// On GPUs they return once queued.
template <class Place = Cpu>
class Group {
  static_assert(detail::check_placement<Place>());

 public:
  /// This rank's number within this group, from 0.
  [[nodiscard]] int rank() const { return transport().rank(); }
  /// The number of ranks, which never changes.
  [[nodiscard]] int size() const { return transport().size(); }
  /// The channel for blocking exchanges of small values. The group must outlive it.
  [[nodiscard]] HostChannel host() const { return detail::host_of(transport()); }

  /// The stream that set-up runs on and that memory is freed on. It suits compute too.
  [[nodiscard]] StreamRef<Place> stream() const { return state_->resources->stream(); }
  /// The stream that the library overlaps its communication on. On a CPU it is `stream()`.
  [[nodiscard]] StreamRef<Place> side_stream() const { return state_->resources->side_stream(); }
  /// Its place among the groups that were split from one.
  [[nodiscard]] Lineage& lineage() const { return transport().lineage(); }
  /// Whether `Native` has reductions of the transport's own to call.
  [[nodiscard]] bool reduces_natively() const { return transport().native_reductions() != nullptr; }
  /// Whether ranks can read each other's memory, through `all_buffers`.
  [[nodiscard]] bool shares_memory() const { return transport().peer_memory() != nullptr; }
  /// Given this rank's buffer from one `allocate` of a multiple of 64 bytes, the start of all
  /// ranks' buffers, which lie side by side.
  /// @pre shares_memory()
  [[nodiscard]] void const* all_buffers(void const* own) const {
    return transport().peer_memory()->all_buffers(own);
  }
  /// Where memory for this rank alone comes from. Subgroups share it.
  [[nodiscard]] std::shared_ptr<Allocator> const& allocator() const {
    return state_->resources->allocator();
  }

  /// Collective, with the same count on every rank. Memory that collectives move without staging
  /// it, ready for any stream. It is freed in the order of `stream()`, before the group is.
  template <class T>
  [[nodiscard]] Buffer<T, Place> allocate(Index count) const {
    auto const bytes = static_cast<Index>(detail::buffer_bytes<T>(count));
    return {transport().allocate({.operation = Operation::allocate, .count = bytes}), count};
  }

  /// The same, for memory that all ranks pass at equal offsets in every call. Only that is safe to
  /// register with a network.
  template <class T>
  [[nodiscard]] Buffer<T, Place> allocate_symmetric(Index count) const {
    auto const bytes = static_cast<Index>(detail::buffer_bytes<T>(count));
    return {transport().allocate_symmetric({.operation = Operation::allocate, .count = bytes}),
            count};
  }

  /// Collective. Throws on every rank, naming `what`, unless each can still allocate its `bytes`.
  void require_memory(std::string_view what, std::uint64_t bytes) const {
    transport().require_memory(what, bytes);
  }

  /// Collective. Grows the memory that reductions stage in now, so that none allocates later.
  void reserve_scratch(std::size_t bytes, StreamRef<Place> stream) const {
    state_->borrow_scratch(bytes, stream);
  }

  /// Collective, but it moves nothing and waits for nobody. It stands for work that all ranks must
  /// do alike, and a later call throws if they gave another label or number.
  /// @{
  void imply(std::string_view label, Index number = 0) const {
    transport().imply(detail::host_call(label, static_cast<std::size_t>(number)));
  }
  void imply_all_gather(std::string_view label) const {
    transport().imply(
        {.operation = Operation::all_gather, .label = detail::Call::make_label(label)});
  }
  /// @}

  /// While the result lives, what is queued on `stream` is one span of the group's `Trace`, if it
  /// has one.
  TraceSpan trace(Activity activity, std::string_view name, std::string_view subject,
                  StreamRef<Place> stream) const {
    return detail::Access::make<TraceSpan>(state_->resources->recorder, activity, name, subject,
                                           stream.native());
  }
  /// The same for a wait on another stream, which on a CPU takes no time and is left out.
  TraceSpan trace_wait(std::string_view subject, StreamRef<Place> stream) const {
    return detail::Access::make<TraceSpan>(
        Place::memory == Memory::device ? state_->resources->recorder : nullptr,
        Activity::communication, "wait", subject, stream.native());
  }

  /// Waits for `stream`. Unlike the stream's own wait, this one ends at the deadline or when a rank
  /// fails. It is not collective.
  void synchronize(StreamRef<Place> stream = {}) const { transport().synchronize(stream.native()); }

  /// No rank's stream passes this until every rank's has reached it.
  void barrier(StreamRef<Place> stream = {}) const {
    auto const span = traced("barrier", {}, stream);
    transport().barrier({.operation = Operation::barrier}, stream.native());
  }

  /// `output` gets every rank's `input`, in rank order. In place, `input` is this rank's run of it.
  /// Traces and errors show the label, and ranks must agree on it.
  template <Elements In, WritableElements Out>
  void all_gather(In const& input, Out&& output, StreamRef<Place> stream = {},
                  std::string_view label = {}) const {
    static_assert(detail::check_same_dtype<In const, Out>());
    auto const in = detail::argument<Place>(input, "all_gather's input");
    auto const out = detail::argument<Place>(output, "all_gather's output");
    detail::require_count("all_gather's output", out.count, in.count * size(),
                          "the input's for each rank");
    detail::require_apart_or_in_place("all_gather", out, in, in.count * rank());
    all_gather(in.data, out.data, in.count, in.dtype, stream, label);
  }

  /// The same for `count` elements a rank of a dtype that is known only at run time. It checks no
  /// argument.
  void all_gather(void const* input, void* output, Index count, DType dtype,
                  StreamRef<Place> stream, std::string_view label = {}) const {
    auto const span = traced("all_gather", label, stream);
    transport().all_gather({.operation = Operation::all_gather,
                            .dtype = dtype,
                            .count = count,
                            .label = detail::Call::make_label(label)},
                           {input, detail::bytes_of(count, dtype)}, output, stream.native());
  }

  /// Rank r's `output` gets the reduction of the r-th run of every `input`. In place, it is that
  /// run. Training dtypes may be mixed, and `Reduce` is the input's unless it is given.
  template <class Algorithm = DefaultAlgorithm<Place>, class Reduce = void, Elements In,
            WritableElements Out>
  void reduce_scatter(In const& input, Out&& output, ReduceOptions const& options = {},
                      StreamRef<Place> stream = {}) const {
    static_assert(check_algorithm<Algorithm>());
    auto const in = detail::argument<Place>(input, "reduce_scatter's input");
    auto const out = detail::argument<Place>(output, "reduce_scatter's output");
    detail::require_count("reduce_scatter's input", in.count, out.count * size(),
                          "the output's for each rank");
    detail::require_apart_or_in_place("reduce_scatter", in, out, out.count * rank());
    auto const span = traced("reduce_scatter", options.label, stream);
    Algorithm::reduce_scatter(
        *this, reduction<Reduce>(input.data(), output.data(), out.count, options), stream);
  }

  /// Every `output` gets the reduction of all inputs. The two may be the same memory.
  template <class Algorithm = DefaultAlgorithm<Place>, class Reduce = void, Elements In,
            WritableElements Out>
  void all_reduce(In const& input, Out&& output, ReduceOptions const& options = {},
                  StreamRef<Place> stream = {}) const {
    static_assert(check_algorithm<Algorithm>());
    auto const in = detail::argument<Place>(input, "all_reduce's input");
    auto const out = detail::argument<Place>(output, "all_reduce's output");
    detail::require_count("all_reduce's output", out.count, in.count, "as many as the input");
    detail::require_apart_or_in_place("all_reduce", in, out, 0);
    auto const span = traced("all_reduce", options.label, stream);
    Algorithm::all_reduce(*this, reduction<Reduce>(input.data(), output.data(), out.count, options),
                          stream);
  }

  /// Every rank's `data` becomes the root's. All give the same count and root.
  template <WritableElements Data>
  void broadcast(Data&& data, int root, StreamRef<Place> stream = {}) const {
    auto const buffer = detail::argument<Place>(data, "broadcast's data");
    detail::require_rank("broadcast's root", root, size());
    auto const span = traced("broadcast", {}, stream);
    transport().broadcast(call(Operation::broadcast, buffer, root), buffer, stream.native());
  }

  /// The r-th of `input`'s equal runs goes to rank r. The two must not overlap.
  template <Elements In, WritableElements Out>
  void all_to_all(In const& input, Out&& output, StreamRef<Place> stream = {}) const {
    static_assert(detail::check_same_dtype<In const, Out>());
    auto const in = detail::argument<Place>(input, "all_to_all's input");
    auto const out = detail::argument<Place>(output, "all_to_all's output");
    detail::require_count("all_to_all's input", in.count, detail::round_up<Index>(in.count, size()),
                          "as many for each rank, unless counts are given");
    detail::require_count("all_to_all's output", out.count, in.count, "as many as the input");
    Index const each = in.count / size();
    for (std::size_t peer = 0; peer < state_->sends.size(); ++peer) {
      state_->sends[peer] = in.part(static_cast<Index>(peer) * each, each);
      state_->receives[peer] = out.part(static_cast<Index>(peer) * each, each);
    }
    swap_runs(call(Operation::all_to_all, in), in, out, stream);
  }

  /// The uneven form. The counts, one for each rank, are in host memory.
  template <Elements In, WritableElements Out>
  void all_to_all(In const& input, std::span<Index const> send_counts, Out&& output,
                  std::span<Index const> receive_counts, StreamRef<Place> stream = {}) const {
    static_assert(detail::check_same_dtype<In const, Out>());
    auto const in = detail::argument<Place>(input, "all_to_all's input");
    auto const out = detail::argument<Place>(output, "all_to_all's output");
    detail::split_by_counts("all_to_all's input", in, send_counts, std::span{state_->sends});
    detail::split_by_counts("all_to_all's output", out, receive_counts,
                            std::span{state_->receives});
    auto const self = static_cast<std::size_t>(rank());
    detail::require_count("what all_to_all sends to its own rank", send_counts[self],
                          receive_counts[self], "the count that it receives from itself");
    swap_runs({.operation = Operation::uneven_all_to_all, .dtype = in.dtype}, in, out, stream);
  }

  /// Matches the peer's next `receive` from this rank, and may hold the stream until then. Ranks
  /// that both send and receive should use `exchange`.
  template <Elements Data>
  void send(Data const& data, int peer, StreamRef<Place> stream = {}) const {
    auto const buffer = detail::argument<Place>(data, "send's data");
    require_other_rank("send's peer", peer);
    auto const span = traced("send", {}, stream);
    transport().exchange({.send = call(Operation::send, buffer, peer)}, buffer, {},
                         stream.native());
  }

  /// Matches the peer's next `send` to this rank, which has the same count and dtype. Other ranks
  /// take no part.
  template <WritableElements Data>
  void receive(Data&& data, int peer, StreamRef<Place> stream = {}) const {
    auto const buffer = detail::argument<Place>(data, "receive's data");
    require_other_rank("receive's peer", peer);
    auto const span = traced("receive", {}, stream);
    transport().exchange({.receive = call(Operation::receive, buffer, peer)}, {}, buffer,
                         stream.native());
  }

  /// A `send` to one rank and a `receive` from another, or from the same, that proceed together.
  /// So neighbours can send each other any amount at once. With no peer, that half is left out.
  /// Both peers may be this rank, as in a ring of one.
  template <Elements Sent, WritableElements Received>
  void exchange(Sent const& sent, std::optional<int> to, Received&& received,
                std::optional<int> from, StreamRef<Place> stream = {}) const {
    auto const out = to ? detail::argument<Place>(sent, "what exchange sends") : detail::Argument{};
    auto const in =
        from ? detail::argument<Place>(received, "what exchange receives") : detail::Argument{};
    detail::PairedCalls const calls = detail::paired_calls(out, to, in, from, rank(), size());
    auto const span = traced("exchange", {}, stream);
    if (to == rank()) return Place::copy(in.data, out.data, in.bytes(), stream);
    transport().exchange(calls, out, in, stream.native());
  }

  /// Collective. Ranks of one colour form a group, ordered by key and then by rank. A rank whose
  /// colour is negative joins none.
  [[nodiscard]] std::optional<Group> split(int color, int key = 0) const {
    std::vector<int> const members = detail::members_of_split(host(), color, key);
    auto part = transport().split(members);
    if (!part) return std::nullopt;
    part->lineage() = {transport().lineage(), members};
    return Group{state_->resources, std::move(part)};
  }

  /// True for copies of one handle, whatever their threads. Groups that were made apart differ,
  /// even with the same ranks.
  friend bool operator==(Group const& a, Group const& b) {
    return &a.transport() == &b.transport();
  }

  /// For the transports and algorithms of `comm/` alone.
  friend detail::GroupState<Place>& state_of(Group const& group) { return *group.state_; }

 private:
  friend struct detail::Access;

  using Operation = detail::Operation;

  Group(std::shared_ptr<detail::GroupResources<Place>> resources,
        std::shared_ptr<detail::Transport> transport)
      : state_{std::make_shared<detail::GroupState<Place>>(std::move(resources),
                                                           std::move(transport))} {}

  [[nodiscard]] detail::Transport& transport() const { return *state_->transport; }

  TraceSpan traced(std::string_view name, std::string_view label, StreamRef<Place> stream) const {
    return trace(Activity::communication, name, label, stream);
  }

  static detail::Call call(Operation operation, detail::Argument const& data, int peer = 0) {
    return {.operation = operation, .dtype = data.dtype, .peer = peer, .count = data.count};
  }

  template <class Algorithm>
  static constexpr bool check_algorithm() {
    static_assert(ReductionAlgorithm<Algorithm, Group>,
                  "shardlib: Algorithm needs static `reduce_scatter` and `all_reduce`, each taking "
                  "(group, reduction, stream); see Ordered for a model");
    return true;
  }

  template <class Reduce, class In, class Out>
  static auto reduction(In const* in, Out* out, Index count, ReduceOptions const& options) {
    using Chosen = std::conditional_t<std::is_void_v<Reduce>, In, Reduce>;

    static_assert((TrainingFloat<In> && TrainingFloat<Out> && TrainingFloat<Chosen>) ||
                      (std::is_same_v<In, Out> && std::is_same_v<In, Chosen>),
                  "shardlib: a reduction can mix only float, bf16 and fp16");
    if (options.weights != nullptr) {
      if (!TrainingFloat<In> || options.op != ReduceOp::sum) {
        throw UsageError("weights apply only to sums of float32, bfloat16 or float16.");
      }
      Place::require_accessible(options.weights, "the array of weights");
    }
    return Reduction<In, Out, Chosen>{in, out, count, options};
  }

  void swap_runs(detail::Call const& signature, detail::Argument const& in,
                 detail::Argument const& out, StreamRef<Place> stream) const {
    if (detail::overlap(in, out)) {
      throw UsageError("all_to_all: the input and the output overlap. Keep them apart.");
    }
    auto const span = traced("all_to_all", {}, stream);
    transport().all_to_all(signature, state_->sends, state_->receives, stream.native());
  }

  void require_other_rank(std::string_view what, int peer) const {
    detail::require_rank(what, peer, size());
    if (peer == rank()) throw UsageError(what, " is this rank itself. Copy the data instead.");
  }

  std::shared_ptr<detail::GroupState<Place>> state_;
};

namespace detail {

template <class Place>
Group<Place> group_over(std::shared_ptr<GroupResources<Place>> resources,
                        std::shared_ptr<Transport> transport) {
  return Access::make<Group<Place>>(std::move(resources), std::move(transport));
}

/// CPU ranks whose own memory comes from `allocator`, if that is set.
Group<> group_on_host(std::shared_ptr<Transport> transport,
                      std::shared_ptr<Allocator> const& allocator);

/// Memory of this rank alone, from the group's allocator and in the order of its stream.
template <class T, class Place>
Buffer<T, Place> local_buffer(Group<Place> const& group, Index count) {
  return {count, group.stream(), group.allocator()};
}

/// Copies to the host what `stream` has produced. The wait comes first, because a copy to pageable
/// memory would wait with no deadline.
template <class Place>
void read_back(Group<Place> const& group, void* host, void const* data, std::size_t bytes,
               StreamRef<Place> stream) {
  group.synchronize(stream);
  Place::copy(host, data, bytes, stream);
}

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/group.ipp>
#endif
