#pragma once

#include <shardlib/embedding/keyed_jagged.hpp>
#include <shardlib/embedding/table_layout.hpp>
#include <shardlib/kernels/rows.hpp>
#include <shardlib/tensor/scratch.hpp>

#include <span>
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

/// Turns a feature's bags into requests. See Note [Routing].
class Router {
 public:
  void route(TableLayout const& layout, Pooling pooling, std::span<Index const> offsets,
             KeyedJagged const& input, RoutedFeature& routed);

 private:
  struct Work {
    TableLayout const& layout;
    Pooling pooling;
    std::span<Index const> offsets;
    Index const* ids;
    float const* weights;
    RoutedFeature& routed;

    [[nodiscard]] Index bags() const { return std::ssize(offsets) - 1; }
    [[nodiscard]] Index id_count() const { return offsets.back() - offsets.front(); }
    [[nodiscard]] Index block_of(Index id) const {
      return layout.block_rows < layout.rows ? id / layout.block_rows : 0;
    }
    [[nodiscard]] float share_of(Index bag) const {
      return pooling == Pooling::mean ? 1 / static_cast<float>(offsets[bag + 1] - offsets[bag]) : 1;
    }
  };

  /// Lists the distinct ids in `distinct_`, and writes each id's index there to the outputs' ids.
  void find_distinct(Work const& work);

  /// Sizes the requests from the tallies, and zeroes those so that they can serve as cursors.
  void shape_requests(Work const& work, bool has_weights);
  /// Makes a segment of each distinct id, and leaves the pooling to the sender.
  void ask_for_rows(Work const& work);
  /// Makes a segment of what each bag has in a block, so that the owners pool.
  void ask_for_sums(Work const& work);

  /// Calls `visit(block, positions)` for a bag's ids: all at once if the table has one block of
  /// rows.
  template <class Visit>
  static void for_each_run(Work const& work, Index bag, Visit visit) {
    Range const all{work.offsets[bag], work.offsets[bag + 1]};
    if (all.empty()) return;
    if (work.routed.requests.size() == 1) return visit(0, all);
    for (Index k = all.begin; k < all.end; ++k) visit(work.block_of(work.ids[k]), Range{k, k + 1});
  }

  struct Tally {
    Index segments = 0;
    Index ids = 0;
    Index last_bag = -1;
  };

  /// What the request to each block of rows has so far.
  std::vector<Tally> tallies_;
  /// An open hash table of indices into `distinct_`, with -1 for a free slot.
  std::vector<Index> slots_;
  std::vector<Index> distinct_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/routing.ipp>
#endif
