#pragma once

#include <shardlib/embedding/keyed_jagged.hpp>
#include <shardlib/embedding/table_layout.hpp>
#include <shardlib/kernels/rows.hpp>
#include <shardlib/tensor/scratch.hpp>

#include <span>
#include <string>
#include <vector>

// Note [Routing]
// A lookup is two sums of rows. A block's owner answers a request, which lists segments of its
// rows, with the sum of each. The sender then sums those answers into its output. Either a segment
// is what a bag has in that block, or it is one distinct id and the sender does the pooling:
// whichever makes fewer rows travel. Backward is the transpose of both. So every sharding is one
// code path.
//
// The host does all routing. Kernels only follow its indices.

namespace shardlib::detail {

/// A `KeyedJagged` that has been checked against the tables.
class CheckedBags {
 public:
  /// Where a feature's bags start, and where the last ends. It has one entry for an idle rank.
  [[nodiscard]] std::span<Index const> offsets_of(std::size_t feature) const;

  [[nodiscard]] Index samples() const { return samples_; }

  /// Checks the input and copies its offsets. It throws on this rank alone.
  void read(Tables const& tables, KeyedJagged const& input, Index capacity);

 private:
  void match_keys(Tables const& tables, std::span<std::string const> keys);
  void read_offsets(KeyedJagged const& input);
  void check_ids(Tables const& tables, std::size_t feature, std::span<Index const> ids) const;

  /// For each feature, the index of its key in the input.
  std::vector<std::size_t> key_of_;
  std::vector<Index> offsets_;
  Index samples_ = 0;
};

/// Segments of weighted rows, as a `RowSums` reads them.
struct Segments {
  std::vector<Index> starts;
  std::vector<Index> ids;
  /// One for each id, or none if all are 1.
  std::vector<float> weights;

  [[nodiscard]] Index count() const { return std::ssize(starts) - 1; }
  [[nodiscard]] std::size_t bytes() const { return bytes_held(starts, ids, weights); }
};

/// Segments where kernels can read them. A CPU reads the host's own.
template <class Place>
class PlacedSegments {
 public:
  /// Returns their sums, whose source and sizes the caller fills in. On a GPU the host waits for
  /// `stream`.
  RowSums upload(Segments const& segments, Group<Place> const& group, StreamRef<Place> stream) {
    auto const place = [&](auto const& host, auto& scratch) {
      return host.empty() ? nullptr : scratch.upload(group, host, stream);
    };
    return {nullptr,
            DType::float32,
            0,
            0,
            place(segments.starts, starts_),
            place(segments.ids, ids_),
            place(segments.weights, weights_),
            std::ssize(segments.ids)};
  }

  [[nodiscard]] std::size_t bytes() const {
    return starts_.bytes() + ids_.bytes() + weights_.bytes();
  }

 private:
  Scratch<Index, Place> starts_;
  Scratch<Index, Place> ids_;
  Scratch<float, Place> weights_;
};

/// A request within a message of 64-bit words: three counts, the starts, the ids, and any weights.
struct RequestInMessage {
  static constexpr Index header_words = 3;

  Index segments;
  Index ids;
  bool has_weights;
  /// The offset of the request in the message, in 64-bit words.
  Index at;

  static RequestInMessage read(std::span<Index const> message, Index at);

  static RequestInMessage of(Segments const& request, Index at) {
    return {request.count(), std::ssize(request.ids), !request.weights.empty(), at};
  }

  [[nodiscard]] Index starts_at() const { return at + header_words; }
  [[nodiscard]] Index ids_at() const { return starts_at() + segments + 1; }
  [[nodiscard]] Index weights_at() const { return ids_at() + ids; }
  [[nodiscard]] Index end() const {
    return weights_at() + (has_weights ? ceil_div(ids, Index{2}) : 0);
  }

  void write(Segments const& request, Index* message) const;
};

/// One feature of one micro-batch, routed.
struct RoutedFeature {
  /// A request for each block of rows, with ids counted from that block's start.
  std::vector<Segments> requests;
  /// Answers are numbered block by block. This has each block's first, and then their total.
  std::vector<Index> first_answer;
  /// Each row of the output, as a sum of answers.
  Segments outputs;

  [[nodiscard]] Index answers() const { return first_answer.back(); }
};

/// Writes each answer's gradient as a sum of the output's gradient rows, in the order of those
/// rows.
void transpose(RoutedFeature const& feature, Segments& answers);

/// The memory that routing works in, which is kept from one feature to the next.
struct RoutingScratch {
  struct Tally {
    Index segments = 0;
    Index ids = 0;
    Index last_bag = -1;
  };

  /// What the request to each block of rows has so far.
  std::vector<Tally> tallies;
  /// An open hash table of indices into `distinct`, with -1 for a free slot.
  std::vector<Index> slots;
  std::vector<Index> distinct;
};

/// Turns a feature's bags into requests. See Note [Routing].
void route_feature(TableLayout const& layout, Pooling pooling, std::span<Index const> offsets,
                   KeyedJagged const& input, RoutingScratch& scratch, RoutedFeature& routed);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/routing.ipp>
#endif
