#pragma once

#include <shardlib/embedding/keyed_jagged.hpp>
#include <shardlib/embedding/table_layout.hpp>
#include <shardlib/kernels/rows.hpp>

#include <algorithm>
#include <bit>
#include <cstring>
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
  /// Empty for ones.
  std::vector<float> weights;

  [[nodiscard]] Index count() const { return std::ssize(starts) - 1; }
  [[nodiscard]] std::size_t bytes() const { return bytes_held(starts, ids, weights); }
};

/// Segments where kernels can read them. A CPU reads the host's own.
template <class Place>
class PlacedSegments {
 public:
  /// The caller fills in the source. On a GPU the host waits for `stream`.
  RowSums upload(Segments const& segments, Group<Place> const& group, StreamRef<Place> stream) {
    auto const place = [&](auto const& host, auto& scratch) {
      return host.empty() ? nullptr : scratch.upload(group, host, stream);
    };
    return {{},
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
  /// Of its header.
  Index at;

  static RequestInMessage read(std::span<Index const> message, Index at) {
    Index const* const header = message.data() + at;
    return {header[0], header[1], header[2] != 0, at};
  }

  static RequestInMessage of(Segments const& request, Index at) {
    return {request.count(), std::ssize(request.ids), !request.weights.empty(), at};
  }

  [[nodiscard]] Index starts_at() const { return at + header_words; }
  [[nodiscard]] Index ids_at() const { return starts_at() + segments + 1; }
  [[nodiscard]] Index weights_at() const { return ids_at() + ids; }
  [[nodiscard]] Index end() const {
    return weights_at() + (has_weights ? ceil_div(ids, Index{2}) : 0);
  }

  void write(Segments const& request, Index* message) const {
    std::ranges::copy(std::array<Index, header_words>{segments, ids, has_weights}, message + at);
    std::ranges::copy(request.starts, message + starts_at());
    std::ranges::copy(request.ids, message + ids_at());
    if (has_weights)
      std::memcpy(message + weights_at(), request.weights.data(),
                  request.weights.size() * sizeof(float));
  }
};

/// One feature of one micro-batch, routed.
struct RoutedFeature {
  /// For each block of rows, with ids counted from its start.
  std::vector<Segments> requests;
  /// Answers are numbered block by block. This has each block's first, and then their total.
  std::vector<Index> first_answer;
  /// Each row of the output, as a sum of answers.
  Segments outputs;

  [[nodiscard]] Index answers() const { return first_answer.back(); }
};

/// Each answer as a sum of rows of the output, in the order of those.
inline void transpose(RoutedFeature const& feature, Segments& answers) {
  Segments const& outputs = feature.outputs;
  fit(answers.starts, feature.answers() + 2);
  fit(answers.ids, std::ssize(outputs.ids));
  fit(answers.weights, std::ssize(outputs.weights));
  std::ranges::fill(answers.starts, 0);
  Index* const next = answers.starts.data() + 1;
  for (Index const answer : outputs.ids) ++next[answer + 1];
  std::partial_sum(answers.starts.begin(), answers.starts.end(), answers.starts.begin());
  for (Index row = 0; row < outputs.count(); ++row) {
    for (Index k = outputs.starts[row]; k < outputs.starts[row + 1]; ++k) {
      Index const at = next[outputs.ids[k]]++;
      answers.ids[at] = row;
      if (!outputs.weights.empty()) answers.weights[at] = outputs.weights[k];
    }
  }
  answers.starts.pop_back();
}

/// Turns a feature's bags into requests. See Note [Routing].
class Router {
 public:
  void route(TableLayout const& layout, Pooling pooling, std::span<Index const> offsets,
             KeyedJagged const& input, RoutedFeature& routed) {
    Work const work{layout,
                    pooling,
                    offsets,
                    input.ids.data(),
                    input.weights.empty() ? nullptr : input.weights.data(),
                    routed};
    routed.requests.resize(layout.row_blocks());
    Index const ids = work.id_count();
    Index const most_sums = std::min(ids, work.bags() * std::ssize(routed.requests));
    // Long bags over a large table have too few duplicates to be worth the search.
    bool const may_merge =
        pooling == Pooling::none || ids <= 2 * most_sums || layout.rows <= most_sums;
    if (may_merge) find_distinct(work);
    may_merge&& std::ssize(distinct_) <= (pooling == Pooling::none ? ids : most_sums)
        ? ask_for_rows(work)
        : ask_for_sums(work);
  }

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

  /// Leaves each id's number among the distinct ones in the outputs' ids.
  void find_distinct(Work const& work) {
    auto const bits =
        static_cast<int>(std::bit_width(static_cast<std::uint64_t>(2 * work.id_count()) | 1));
    slots_.assign(std::size_t{1} << bits, -1);
    distinct_.clear();
    std::vector<Index>& numbers = work.routed.outputs.ids;
    fit(numbers, work.id_count());
    for (Index k = work.offsets.front(); Index & number : numbers) {
      Index const id = work.ids[k++];
      std::size_t slot = static_cast<std::uint64_t>(id) * 0x9e3779b97f4a7c15U >> (64 - bits);
      while (slots_[slot] >= 0 && distinct_[slots_[slot]] != id)
        slot = (slot + 1) & (slots_.size() - 1);
      if (slots_[slot] < 0) {
        slots_[slot] = std::ssize(distinct_);
        distinct_.push_back(id);
      }
      number = slots_[slot];
    }
  }

  /// Sizes the requests from the counts, and sets those to 0 to be used as cursors.
  void shape_requests(Work const& work, bool has_weights) {
    RoutedFeature& routed = work.routed;
    routed.first_answer.assign(1, 0);
    for (std::size_t block = 0; block < routed.requests.size(); ++block) {
      auto const [segments, ids, last_bag] = std::exchange(tallies_[block], {});
      fit(routed.requests[block].starts, segments + 1);
      fit(routed.requests[block].ids, ids);
      fit(routed.requests[block].weights, has_weights ? ids : 0);
      routed.requests[block].starts.back() = ids;
      routed.first_answer.push_back(routed.first_answer.back() + segments);
    }
  }

  void ask_for_rows(Work const& work) {
    RoutedFeature& routed = work.routed;
    tallies_.assign(routed.requests.size(), {});
    for (Index const id : distinct_) {
      Tally& tally = tallies_[work.block_of(id)];
      tally.ids = ++tally.segments;
    }
    shape_requests(work, false);
    for (Index& id : distinct_) {  // each becomes the number of its answer
      Index const block = work.block_of(id);
      Index const at = tallies_[block].ids++;
      routed.requests[block].starts[at] = at;
      routed.requests[block].ids[at] = id - block * work.layout.block_rows;
      id = routed.first_answer[block] + at;
    }

    Segments& outputs = routed.outputs;
    Index const first = work.offsets.front();
    for (Index& number : outputs.ids) number = distinct_[number];
    bool const is_pooled = work.pooling != Pooling::none;
    fit(outputs.starts, (is_pooled ? work.bags() : work.id_count()) + 1);
    for (Index row = 0; Index & start : outputs.starts)
      start = is_pooled ? work.offsets[row++] - first : row++;
    fit(outputs.weights,
        work.weights != nullptr || work.pooling == Pooling::mean ? work.id_count() : 0);
    for (Index bag = 0; !outputs.weights.empty() && bag < work.bags(); ++bag) {
      for (Index k = work.offsets[bag]; k < work.offsets[bag + 1]; ++k) {
        outputs.weights[k - first] =
            work.share_of(bag) * (work.weights == nullptr ? 1 : work.weights[k]);
      }
    }
  }

  void ask_for_sums(Work const& work) {
    RoutedFeature& routed = work.routed;
    tallies_.assign(routed.requests.size(), {});
    for (Index bag = 0; bag < work.bags(); ++bag) {
      for_each_run(work, bag, [&](Index block, Range run) {
        Tally& tally = tallies_[block];
        tally.segments += std::exchange(tally.last_bag, bag) != bag ? 1 : 0;
        tally.ids += run.size();
      });
    }
    shape_requests(work, work.weights != nullptr);

    Segments& outputs = routed.outputs;
    fit(outputs.starts, work.bags() + 1);
    fit(outputs.ids, routed.answers());
    fit(outputs.weights, work.pooling == Pooling::mean ? routed.answers() : 0);
    Index sums = outputs.starts[0] = 0;
    for (Index bag = 0; bag < work.bags(); ++bag) {
      for_each_run(work, bag, [&](Index block, Range run) {
        Tally& tally = tallies_[block];
        Segments& request = routed.requests[block];
        if (std::exchange(tally.last_bag, bag) != bag) {
          if (!outputs.weights.empty()) outputs.weights[sums] = work.share_of(bag);
          outputs.ids[sums++] = routed.first_answer[block] + tally.segments;
          request.starts[tally.segments++] = tally.ids;
        }
        Index const origin = block * work.layout.block_rows;
        std::transform(work.ids + run.begin, work.ids + run.end, request.ids.begin() + tally.ids,
                       [=](Index id) { return id - origin; });
        if (work.weights != nullptr)
          std::copy(work.weights + run.begin, work.weights + run.end,
                    request.weights.begin() + tally.ids);
        tally.ids += run.size();
      });
      outputs.starts[bag + 1] = sums;
    }
  }

  /// Calls `visit(block, positions)` for a bag's ids: all at once if the table has one block of
  /// rows.
  template <class Visit>
  static void for_each_run(Work const& work, Index bag, Visit visit) {
    Range const all{work.offsets[bag], work.offsets[bag + 1]};
    if (work.routed.requests.size() == 1) return all.empty() ? void() : visit(0, all);
    for (Index k = all.begin; k < all.end; ++k) visit(work.block_of(work.ids[k]), Range{k, k + 1});
  }

  struct Tally {
    Index segments = 0;
    Index ids = 0;
    Index last_bag = -1;
  };

  /// By block.
  std::vector<Tally> tallies_;
  /// An open hash table of places in `distinct_`.
  std::vector<Index> slots_;
  std::vector<Index> distinct_;
};

}  // namespace shardlib::detail
