#pragma once

#include <shardlib/embedding/lookup_output.hpp>
#include <shardlib/embedding/owner.hpp>
#include <shardlib/embedding/sharded_tables.hpp>

#include <exception>
#include <vector>

namespace shardlib::detail {

/// The work and the buffers of a `Lookup`, which documents these calls.
template <class Place>
class LookupSteps {
 public:
  explicit LookupSteps(ShardedTables<Place>& tables);
  ~LookupSteps();

  void send_ids(KeyedJagged const& input);
  void look_up();
  Embeddings<float const> return_rows(StreamRef<Place> stream);
  Embeddings<float> gradients(StreamRef<Place> stream);
  void backward(StreamRef<Place> stream);
  [[nodiscard]] std::size_t bytes() const;

 private:
  /// How far the micro-batch has come. Each call needs at least the phase before its own.
  enum class Phase : std::uint8_t { empty, sent, answered, returned, lent };

  struct Feature {
    RoutedFeature routed;
    Segments transposed;
    PlacedSegments<Place> placed;
    /// Where its answers start in `answers_`. They have a matrix for each block of columns.
    Index at = 0;

    [[nodiscard]] std::size_t bytes() const {
      if (Place::memory == Memory::device) return placed.bytes();
      std::size_t sum = routed.outputs.bytes() + transposed.bytes();
      for (Segments const& request : routed.requests) sum += request.bytes();
      return sum;
    }
  };

  [[nodiscard]] Tables const& tables() const { return tables_.tables(); }

  [[nodiscard]] TableLayout const& layout_of(std::size_t feature) const {
    return tables_.layouts_[tables().features()[feature].table];
  }

  void require(Phase least, char const* call, char const* earlier) const;

  /// Where the matrix for a block of feature `f`'s columns starts in `answers_`.
  [[nodiscard]] Index answers_at(std::size_t f, std::size_t column_block) const;
  /// Routes the input, and writes the message for each rank into `outgoing_`.
  void write_requests(KeyedJagged const& input);

  template <class Visit>
  void for_each_request(Visit visit) const {
    for (int peer = 0; peer < group_.size(); ++peer) {
      for (Route const& route : tables_.routes_[static_cast<std::size_t>(peer)]) {
        visit(peer, route,
              features_[route.feature].routed.requests[route.layout->row_block_of(route.block)]);
      }
    }
  }

  /// Collective. Tells each rank the length of its message. A rank with a fault sends -1, so that
  /// sound batches pay nothing for the check.
  void exchange_counts(std::exception_ptr const& fault);
  /// Sums feature `f`'s answers into its rows of the output.
  void sum_answers(std::size_t f);
  /// The transpose of `sum_answers`: it turns the output's gradient into that of the answers.
  void spread_gradients(std::size_t f);
  void send_gradients();

  ShardedTables<Place>& tables_;
  Group<Place> group_;
  StreamRef<Place> side_;
  Phase phase_ = Phase::empty;
  bool has_data_ = false;

  // What it needs to ask for rows.
  CheckedBags bags_;
  Router router_;
  std::vector<Feature> features_;
  Mirror<Index, Place> send_counts_;
  Mirror<Index, Place> outgoing_;
  WireBuffer<Place> asked_;
  /// Where the rows of each parcel of `asked_` start in `answers_`.
  std::vector<Index> parcel_places_;
  /// The decoded answers, and in backward their gradients.
  Scratch<float, Place> answers_;
  Index answer_floats_ = 0;
  OutputLayout layout_;
  Scratch<float, Place> output_;
  Scratch<float, Place> gradient_;

  // What it needs to answer other ranks' requests.
  Mirror<Index, Place> receive_counts_;
  Owner<Place> owner_;
  /// The version of the tables' weights that the answers were read from.
  Index answered_version_ = 0;

  LastUse<Place> last_use_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/lookup_steps.ipp>
#endif
