#pragma once

#include <shardlib/comm/recorder.hpp>
#include <shardlib/comm/transport.hpp>
#include <shardlib/device/placement.hpp>

#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// What a group shares with its subgroups.
template <class Place>
class GroupResources {
 public:
  /// Without `stream`, the group makes its own.
  explicit GroupResources(std::optional<StreamRef<Place>> stream = {},
                          std::shared_ptr<Allocator> allocator = nullptr)
      : owned_{stream ? std::nullopt : std::make_optional<typename Place::Stream>()},
        stream_{stream ? *stream : StreamRef<Place>{*owned_}},
        allocator_{allocator ? std::move(allocator) : Place::default_allocator()} {}

  [[nodiscard]] StreamRef<Place> stream() const { return stream_; }
  [[nodiscard]] std::shared_ptr<Allocator> const& allocator() const { return allocator_; }

  /// The stream that communication overlaps on.
  [[nodiscard]] StreamRef<Place> side_stream() const {
    return Place::memory == Memory::device ? StreamRef<Place>{side_} : stream_;
  }

  /// The stream of a model's gathers, which so pass the kernels and copies around its reductions.
  /// The transport still runs the calls of all streams in the order of their issue.
  [[nodiscard]] StreamRef<Place> gather_stream() const {
    return Place::memory == Memory::device ? StreamRef<Place>{gathers_} : stream_;
  }

  /// Set while the group is traced.
  Recorder* recorder = nullptr;

 private:
  std::optional<typename Place::Stream> owned_;
  StreamRef<Place> stream_;
  typename Place::Stream side_ = Place::urgent_stream();
  typename Place::Stream gathers_ = Place::urgent_stream();
  std::shared_ptr<Allocator> allocator_;
};

/// Where a group's reductions stage their data. Growing it is collective, so it belongs to the
/// transport, whichever handles a rank has made on that.
template <class Place>
class ReductionScratch {
 public:
  explicit ReductionScratch(StreamRef<Place> home) : home_{home}, use_{home} {}

  /// Collective. At least `bytes` for `stream`'s use until `give_back`. It grows to the largest
  /// request and then never allocates again.
  std::byte* borrow(Transport& transport, std::size_t bytes, StreamRef<Place> stream) {
    if (bytes > bytes_) {
      use_.order(home_);
      memory_.reset();
      bytes_ = 0;
      Scope const in_passing = transport.lineage().excuse_for_now();
      memory_ = transport.allocate_symmetric({.operation = Operation::allocate,
                                              .count = static_cast<Index>(bytes),
                                              .label = Call::make_label("a reduction's scratch")});
      bytes_ = bytes;
    }
    use_.order(stream);
    return static_cast<std::byte*>(memory_.get());
  }

  void give_back(StreamRef<Place> stream) { use_.record(stream); }

 private:
  StreamRef<Place> home_;
  Allocation memory_;
  std::size_t bytes_ = 0;
  LastUse<Place> use_;
};

/// What the handles of one group share, and what algorithms work with.
template <class Place>
struct GroupState {
  GroupState(std::shared_ptr<GroupResources<Place>> shared, std::shared_ptr<Transport> mover)
      : resources{std::move(shared)},
        transport{std::move(mover)},
        sends(static_cast<std::size_t>(transport->size())),
        receives(sends.size()),
        scratch{std::make_shared<ReductionScratch<Place>>(resources->stream())} {}

  /// Collective. See `ReductionScratch::borrow`.
  std::byte* borrow_scratch(std::size_t bytes, StreamRef<Place> stream) {
    return scratch->borrow(*transport, bytes, stream);
  }

  std::shared_ptr<GroupResources<Place>> resources;
  std::shared_ptr<Transport> transport;
  /// An entry for each rank, kept so that an all-to-all allocates nothing.
  std::vector<Outgoing> sends;
  std::vector<Incoming> receives;
  std::shared_ptr<ReductionScratch<Place>> scratch;
};

template <class Group>
auto gather_stream_of(Group const& group) {
  return state_of(group).resources->gather_stream();
}

}  // namespace shardlib::detail
