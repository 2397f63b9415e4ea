#pragma once

#include <shardlib/embedding/lookup_output.hpp>
#include <shardlib/embedding/owner.hpp>

#include <exception>
#include <memory>
#include <vector>

namespace shardlib {

/// One micro-batch on its way through sharded tables. It keeps its memory from one to the next, so
/// reuse it; to overlap the next batch with this one, use two. The tables must outlive it.
///
/// Every rank makes the same calls in the same order, with or without data. See Note [Routing]
/// in routing.hpp.
template <class Place = Cpu>
class Lookup {
 public:
  /// Not collective. Its buffers grow with the first batches.
  explicit Lookup(ShardedTables<Place>& tables);
  ~Lookup();

  /// Collective. `send_ids`, `look_up` and `return_rows` at once.
  Embeddings<float const> forward(KeyedJagged const& input, StreamRef<Place> stream = {});

  /// Collective. Checks the ids, and sends each to its owner. The input may then be freed. On a GPU
  /// the host waits for the side stream.
  /// @throws UsageError or ShapeError on every rank, if any has a bad input. The tables do not
  /// change, but this lookup's earlier micro-batch can go no further.
  void send_ids(KeyedJagged const& input);

  /// Queues this rank's answers to the requests that it has had. It does not communicate.
  void look_up();

  /// Collective. The output, for work on `stream` until this lookup next returns rows. If the
  /// tables have changed since `look_up`, that is done again. On a GPU the host waits for the side
  /// stream, and so for `stream`.
  Embeddings<float const> return_rows(StreamRef<Place> stream = {});

  /// Where the gradient of the micro-batch's mean loss goes, laid out like the output. It is zeroed
  /// on `stream`. Write it there, before `backward`. This does not communicate.
  Embeddings<float> gradients(StreamRef<Place> stream = {});

  /// Collective. Sends the gradients to the owners of their rows, where they wait for the step.
  /// It reads them after the work queued on `stream`, for which on a GPU the host waits.
  void backward(StreamRef<Place> stream = {});

  /// What it holds in the placement's memory.
  [[nodiscard]] std::size_t bytes() const;

 private:
  using Loops = detail::Loops<Place>;

  enum class Phase : std::uint8_t { empty, sent, answered, returned, lent };

  struct Feature {
    detail::RoutedFeature routed;
    detail::Segments transposed;
    detail::PlacedSegments<Place> placed;
    /// Of its answers, which have a matrix for each block of columns.
    Index at = 0;

    [[nodiscard]] std::size_t bytes() const {
      if (Place::memory == Memory::device) return placed.bytes();
      std::size_t sum = routed.outputs.bytes() + transposed.bytes();
      for (detail::Segments const& request : routed.requests) sum += request.bytes();
      return sum;
    }
  };

  [[nodiscard]] Tables const& tables() const { return tables_.tables(); }

  [[nodiscard]] detail::TableLayout const& layout_of(std::size_t feature) const {
    return tables_.layout_for(feature);
  }

  void require(Phase least, char const* call, char const* earlier) const;

  /// Where a block of columns starts among a feature's answers.
  [[nodiscard]] Index answers_at(std::size_t f, std::size_t column_block) const;
  void write_requests(KeyedJagged const& input);

  template <class Visit>
  void for_each_request(Visit visit) const {
    for (int peer = 0; peer < group_.size(); ++peer) {
      for (detail::Route const& route : tables_.routes_[static_cast<std::size_t>(peer)]) {
        visit(peer, route,
              features_[route.feature]
                  .routed.requests[layout_of(route.feature).row_block_of(route.block)]);
      }
    }
  }

  /// A rank with a fault sends -1, so that sound batches pay nothing for the check.
  void exchange_counts(std::exception_ptr const& fault);
  void sum_answers(std::size_t f);

  /// The transpose of that.
  void spread_gradients(std::size_t f);
  void send_gradients();

  ShardedTables<Place>& tables_;
  Group<Place> group_;
  StreamRef<Place> side_;
  Phase phase_ = Phase::empty;
  bool has_data_ = false;

  // As a sender.
  detail::CheckedBags bags_;
  detail::Router router_;
  std::vector<Feature> features_;
  detail::Mirror<Index, Place> send_counts_;
  detail::Mirror<Index, Place> outgoing_;
  detail::WireBuffer<Place> asked_;
  /// Of each of those parcels, in `answers_`.
  std::vector<Index> parcel_places_;
  /// In backward, their gradients.
  detail::Scratch<float, Place> answers_;
  Index answer_floats_ = 0;
  detail::OutputLayout layout_;
  detail::Scratch<float, Place> output_;
  detail::Scratch<float, Place> gradient_;

  // As an owner.
  detail::Mirror<Index, Place> receive_counts_;
  detail::Owner<Place> owner_;
  Index answered_version_ = 0;

  detail::LastUse<Place> last_use_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/lookup.ipp>
#endif
