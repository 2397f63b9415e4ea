#pragma once

#include <shardlib/device/segment_sort.hpp>
#include <shardlib/embedding/table_layout.hpp>

#include <cstdint>

// Note [Routing]
// A lookup is two sums of rows. A block's owner answers a request, which lists segments of its
// rows, with the sum of each. The sender then sums those answers into its output. Either a segment
// is what a bag has in that block, or repeats are merged, so that it is one distinct id and the
// sender does the pooling: whichever cannot make more rows travel. Backward is the transpose of
// both. So every sharding is one code path.
//
// The kernels below route all features at once, wherever the ids are, and the host learns only the
// size of each request. They come in the order in which they run. A key has the same positions in
// each array as its ids have in the input, and uses as many of them as it needs. Its answers are
// numbered block by block.

namespace shardlib::detail {

/// What the host knows of one key of the input.
struct KeyToRoute {
  Range bags;
  RowCut cut;
  Pooling pooling;

  /// Open ids always merge, so that their sums do not depend on the number of blocks.
  [[nodiscard]] SHARDLIB_INLINE bool merges(Index ids) const {
    Index const most_distinct = ids < cut.rows ? ids : cut.rows;
    return pooling == Pooling::none || cut.is_open || most_distinct <= bags.size() * cut.blocks;
  }
};

/// One key, as a part for `for_each_in`.
struct RoutedKey : KeyToRoute {
  Index number;
  Range ids;
  bool is_merged;
  Index length;

  SHARDLIB_INLINE static RoutedKey of(KeyToRoute const* keys, Index const* starts, Index number) {
    Range const ids{starts[number], starts[number + 1]};
    return {keys[number], number, ids, keys[number].merges(ids.size()), ids.size()};
  }

  [[nodiscard]] SHARDLIB_INLINE bool is_sorted() const { return is_merged || cut.blocks > 1; }

  /// This, for a kernel that visits so many of its positions.
  [[nodiscard]] SHARDLIB_INLINE RoutedKey first(Index count) const {
    RoutedKey part = *this;
    part.length = count;
    return part;
  }
};

/// The arrays of one micro-batch's routing, in the placement's memory.
struct Routing {
  KeyToRoute const* keys;
  Index key_count;
  Index bag_count;
  Index id_count;
  /// The input. `weights` may be null.
  Index const* offsets;
  Index const* ids;
  float const* weights;

  /// Set for a bad offset or id. Bad offsets leave every key without ids.
  Index* has_fault;
  /// Each key's first position, and then the end.
  Index* key_starts;
  std::uint8_t* sort_bits;
  SegmentSort sort;
  /// The row of its key's output that each sorted id goes to.
  Index* bags;

  /// The ids and the weights of the requests, block by block.
  Index* asked_ids;
  float* asked_weights;
  /// Where each answer's ids start in the sorted order. A key has one entry more than its ids.
  Index* answer_starts;
  /// The terms of the outputs, which are answers, and of the answers' gradients, which are outputs.
  /// The weights are null if all would be 1.
  /// @{
  Index* answers;
  float* answer_weights;
  Index* outputs;
  float* output_weights;
  /// @}

  [[nodiscard]] SHARDLIB_INLINE RoutedKey key(Index number) const {
    return RoutedKey::of(keys, key_starts, number);
  }

  /// What pooling multiplies the rows of a bag by.
  [[nodiscard]] SHARDLIB_INLINE float share_of(Pooling pooling, Index bag) const {
    Index const length = offsets[bag + 1] - offsets[bag];
    return pooling == Pooling::mean && length > 0 ? ieee::divide(1, static_cast<float>(length)) : 1;
  }
};

/// Runs for each offset. Lengths have been summed modulo 2^64, which cannot hide a bad one.
struct CheckOffsets {
  Routing at;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    Index const offset = at.offsets[i];
    bool const is_sound = (i == 0 ? offset == 0 : offset >= at.offsets[i - 1]) &&
                          (i < at.bag_count || offset == at.id_count);
    if (!is_sound) *at.has_fault = 1;
  }
};

/// Runs for each key, and finds its ids and how they are to be sorted.
struct OpenKeys {
  Routing at;

  SHARDLIB_HOST_DEVICE void operator()(Index number) const {
    KeyToRoute const key = at.keys[number];
    Range const ids =
        *at.has_fault != 0 ? Range{} : Range{at.offsets[key.bags.begin], at.offsets[key.bags.end]};
    at.key_starts[number + 1] = ids.end;
    at.sort_bits[number] = key.merges(ids.size()) ? key.cut.sort_bits()
                           : key.cut.blocks > 1   ? key_bits(key.cut.blocks - 1)
                                                  : std::uint8_t{0};
  }
};

/// Checks each id, and writes its key for the sort, or else asks for it where it stands.
struct ReadIds {
  Routing at;

  [[nodiscard]] SHARDLIB_INLINE RoutedKey part(Index key) const { return at.key(key); }

  SHARDLIB_INLINE void operator()(RoutedKey const& key, Index i) const {
    Index const k = key.ids.begin + i;
    Index id = at.ids[k];
    if (!key.cut.has(id)) {
      *at.has_fault = 1;
      id = 0;
    }
    if (key.is_sorted()) {
      at.sort.keys[k] =
          key.is_merged ? key.cut.sort_key(id) : static_cast<std::uint64_t>(key.cut.block_of(id));
    } else {
      at.asked_ids[k] = id;
      if (at.weights != nullptr) at.asked_weights[k] = at.weights[k];
    }
  }
};

/// Runs over bags, and gives each id that will be sorted its row of the output and its weight
/// there.
struct NoteBags {
  struct Bag {
    Index first;
    Index length;
    /// The output's row for its first id, and the step to that of the next.
    Index row;
    Index step;
    float share;
  };

  Routing at;

  [[nodiscard]] SHARDLIB_INLINE Bag part(Index bag) const {
    RoutedKey const key = at.key(first_where(
        {0, at.key_count}, [&](Index number) { return at.keys[number].bags.end > bag; }));
    if (!key.is_sorted() || key.ids.empty()) return {};
    Index const first = at.offsets[bag];
    bool const is_pooled = key.pooling != Pooling::none;
    return {first, at.offsets[bag + 1] - first,
            is_pooled ? bag - key.bags.begin : first - key.ids.begin, is_pooled ? 0 : 1,
            at.share_of(key.pooling, bag)};
  }

  SHARDLIB_INLINE void operator()(Bag const& bag, Index i) const {
    Index const k = bag.first + i;
    at.bags[k] = bag.row + i * bag.step;
    if (at.answer_weights != nullptr)
      at.answer_weights[k] =
          at.weights == nullptr ? bag.share : ieee::multiply(bag.share, at.weights[k]);
  }
};

/// Runs over the sorted ids. It asks for each, or if they merge, for the first of each run.
struct FileIds {
  Routing at;

  [[nodiscard]] SHARDLIB_INLINE RoutedKey part(Index number) const {
    RoutedKey const key = at.key(number);
    return key.first(key.is_sorted() ? key.length : 0);
  }

  SHARDLIB_INLINE void operator()(RoutedKey const& key, Index i) const {
    Index const sorted = key.ids.begin + i;
    Index const given = at.sort.order[sorted];
    if (!key.is_merged) {
      at.asked_ids[sorted] = at.ids[given];
      if (at.weights != nullptr) at.asked_weights[sorted] = at.weights[given];
      return start_sums(key, sorted);
    }
    Index const answer = at.sort.runs[sorted];
    at.answers[given] = answer;
    at.outputs[sorted] = at.bags[given];
    if (at.answer_weights != nullptr) at.output_weights[sorted] = at.answer_weights[given];
    Index* const starts = at.answer_starts + key.ids.begin + key.number;
    if (i + 1 == key.length) starts[answer + 1] = key.ids.end;
    if (i > 0 && at.sort.runs[sorted - 1] == answer) return;
    starts[answer] = sorted;
    at.asked_ids[key.ids.begin + answer] = at.ids[given];
  }

 private:
  /// An id starts its own answer if it is the first there, and any empty ones before that.
  SHARDLIB_INLINE void start_sums(RoutedKey const& key, Index sorted) const {
    auto const answer_of = [&](Index k) {
      return static_cast<Index>(at.sort.keys[k]) * key.bags.size() + at.bags[at.sort.order[k]];
    };
    Index* const starts = at.answer_starts + key.ids.begin + key.number;
    Index const own = answer_of(sorted);
    Index answer = sorted == key.ids.begin ? 0 : answer_of(sorted - 1) + 1;
    for (; answer <= own; ++answer) starts[answer] = sorted;
    for (; sorted + 1 == key.ids.end && answer <= key.bags.size() * key.cut.blocks; ++answer)
      starts[answer] = key.ids.end;
  }
};

/// Runs over the answers of keys that do not merge, which have one for each block and bag.
struct FileBags {
  Routing at;

  [[nodiscard]] SHARDLIB_INLINE RoutedKey part(Index number) const {
    RoutedKey const key = at.key(number);
    return key.first(key.is_merged ? 0 : key.bags.size() * key.cut.blocks);
  }

  SHARDLIB_INLINE void operator()(RoutedKey const& key, Index answer) const {
    Index const block = answer / key.bags.size();
    Index const row = answer - block * key.bags.size();
    if (!key.is_sorted()) {
      Index* const starts = at.answer_starts + key.ids.begin + key.number;
      starts[answer] = at.offsets[key.bags.begin + row];
      if (answer + 1 == key.length) starts[answer + 1] = key.ids.end;
    }
    Index const term = key.ids.begin + row * key.cut.blocks + block;
    at.answers[term] = answer;
    at.outputs[key.ids.begin + answer] = row;
    if (at.answer_weights == nullptr) return;
    at.answer_weights[term] = at.output_weights[key.ids.begin + answer] =
        at.share_of(key.pooling, key.bags.begin + row);
  }
};

/// What a rank says of a request before it sends it.
struct RequestSize {
  enum class Form : Index { rows, sums, weighted_sums, fault };

  Form form;
  Range answers;
  /// Its part of its key's asked ids.
  Range ids;

  /// A message has the starts of the request's segments, its ids and its weights, in 64-bit words.
  /// @{
  [[nodiscard]] Index start_words() const { return form == Form::rows ? 0 : answers.size() + 1; }
  [[nodiscard]] Index weight_words() const {
    return form == Form::weighted_sums ? ceil_div(ids.size(), Index{2}) : 0;
  }
  [[nodiscard]] Index words() const { return start_words() + ids.size() + weight_words(); }
  /// @}
};

/// A feature, and a block of its table's rows. One with no feature tells of a fault, and has as
/// many `ids` as its `block` says, which is 1 in an evaluation.
struct RequestToSize {
  static constexpr Index no_feature = -1;
  /// For open ids: the `answers` are those of all blocks, and the `ids` those of the busiest.
  static constexpr Index all_blocks = -1;

  Index feature;
  Index block;
};

/// Runs for each request to each rank.
struct SizeRequests {
  Routing at;
  RequestToSize const* requests;
  Index const* key_of_feature;
  RequestSize* sizes;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    using Form = RequestSize::Form;
    RequestToSize const request = requests[i];
    sizes[i] = {*at.has_fault != 0 ? Form::fault : Form::rows, {}, {}};
    if (request.feature == RequestToSize::no_feature) sizes[i].ids.end = request.block;
    if (*at.has_fault != 0 || request.feature == RequestToSize::no_feature) return;
    RoutedKey const key = at.key(key_of_feature[request.feature]);
    if (request.block == RequestToSize::all_blocks) {
      for (Index block = 1; block <= key.cut.blocks; ++block) {
        Index const count = distinct_before(key, block) - sizes[i].answers.end;
        sizes[i].answers.end += count;
        if (count > sizes[i].ids.end) sizes[i].ids.end = count;
      }
      return;
    }
    if (key.is_merged) {
      Range const answers{distinct_before(key, request.block),
                          distinct_before(key, request.block + 1)};
      sizes[i] = {Form::rows, answers, answers};
      return;
    }
    Range const answers{request.block * key.bags.size(), (request.block + 1) * key.bags.size()};
    Index const* const starts = at.answer_starts + key.ids.begin + key.number;
    sizes[i] = {at.weights == nullptr ? Form::sums : Form::weighted_sums,
                answers,
                {starts[answers.begin] - key.ids.begin, starts[answers.end] - key.ids.begin}};
  }

 private:
  [[nodiscard]] SHARDLIB_INLINE Index distinct_before(RoutedKey const& key, Index block) const {
    Index const end = first_where(
        key.ids, [&](Index sorted) { return key.cut.block_of_key(at.sort.keys[sorted]) >= block; });
    return end == key.ids.begin ? 0 : Index{at.sort.runs[end - 1]} + 1;
  }
};

/// Copies indices, and counts them from `origin`.
struct CopyIndices {
  Index const* from;
  Index* to;
  Index origin = 0;

  SHARDLIB_INLINE void operator()(Index i) const { to[i] = from[i] - origin; }
};

struct CopyWeights {
  float const* from;
  float* to;

  SHARDLIB_INLINE void operator()(Index i) const { to[i] = from[i]; }
};

}  // namespace shardlib::detail
