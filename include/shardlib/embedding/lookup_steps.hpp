#pragma once

#include <shardlib/embedding/lookup_output.hpp>
#include <shardlib/embedding/owner.hpp>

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
  enum class Phase : std::uint8_t { empty, sent, answered, returned, lent };

  struct Feature {
    RoutedFeature routed;
    Segments transposed;
    PlacedSegments<Place> placed;
    /// Of its answers, which have a matrix for each block of columns.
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
    return tables_.layout_for(feature);
  }

  void require(Phase least, char const* call, char const* earlier) const;

  /// Where a block of columns starts among a feature's answers.
  [[nodiscard]] Index answers_at(std::size_t f, std::size_t column_block) const;
  void write_requests(KeyedJagged const& input);

  template <class Visit>
  void for_each_request(Visit visit) const {
    for (int peer = 0; peer < group_.size(); ++peer) {
      for (Route const& route : tables_.routes_[static_cast<std::size_t>(peer)]) {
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
  CheckedBags bags_;
  Router router_;
  std::vector<Feature> features_;
  Mirror<Index, Place> send_counts_;
  Mirror<Index, Place> outgoing_;
  WireBuffer<Place> asked_;
  /// Of each of those parcels, in `answers_`.
  std::vector<Index> parcel_places_;
  /// In backward, their gradients.
  Scratch<float, Place> answers_;
  Index answer_floats_ = 0;
  OutputLayout layout_;
  Scratch<float, Place> output_;
  Scratch<float, Place> gradient_;

  // As an owner.
  Mirror<Index, Place> receive_counts_;
  Owner<Place> owner_;
  Index answered_version_ = 0;

  LastUse<Place> last_use_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/lookup_steps.ipp>
#endif
