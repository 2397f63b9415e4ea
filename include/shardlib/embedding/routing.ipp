#pragma once

#include <shardlib/embedding/routing.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>

namespace shardlib::detail {

SHARDLIB_BODY std::span<Index const> CheckedBags::offsets_of(std::size_t feature) const {
  auto const count = static_cast<std::size_t>(samples_);
  return std::span{offsets_}.subspan(key_of_[feature] * count, count + 1);
}

SHARDLIB_BODY void CheckedBags::read(Tables const& tables, KeyedJagged const& input,
                                     Index capacity) {
  if (std::ssize(input.ids) > capacity) {
    throw UsageError("a lookup has ", input.ids.size(),
                     " ids, which is past the declared capacity of ", capacity,
                     ". Raise `capacity`, or use smaller micro-batches.");
  }
  if (!input.weights.empty() && input.weights.size() != input.ids.size()) {
    throw ShapeError("a lookup has ", input.ids.size(), " ids and ", input.weights.size(),
                     " weights. Give one for each, or none.");
  }
  match_keys(tables, input.keys);
  read_offsets(input);
  for (std::size_t feature = 0; feature < key_of_.size(); ++feature)
    check_ids(tables, feature, input.ids);
}

SHARDLIB_BODY void CheckedBags::match_keys(Tables const& tables,
                                           std::span<std::string const> keys) {
  std::size_t const unset = keys.size();
  key_of_.assign(tables.features().size(), unset);
  for (std::size_t key = 0; key < keys.size(); ++key) {
    auto const feature = tables.find_feature(keys[key]);
    if (feature && std::exchange(key_of_[*feature], key) == unset) continue;
    throw UsageError("a lookup has the key ", quote(keys[key]),
                     feature ? " twice" : ", which is no table's feature",
                     ". Give each feature once.");
  }
  auto const missing = std::ranges::find(key_of_, unset);
  if (keys.empty() || missing == key_of_.end()) return;
  throw UsageError(
      "a lookup lacks the key ",
      quote(tables.features()[static_cast<std::size_t>(missing - key_of_.begin())].name),
      ". Give every feature, with empty bags if need be.");
}

SHARDLIB_BODY void CheckedBags::read_offsets(KeyedJagged const& input) {
  if (!input.lengths.empty() && !input.offsets.empty())
    throw UsageError("a lookup has lengths and offsets. Give one of the two.");
  bool const has_offsets = !input.offsets.empty();
  Index const bags = has_offsets ? std::ssize(input.offsets) - 1 : std::ssize(input.lengths);
  Index const keys = std::ssize(input.keys);
  Index const total = std::ssize(input.ids);
  samples_ = keys == 0 ? 0 : bags / keys;
  if (samples_ * keys != bags) {
    throw ShapeError("a lookup has ", bags, " bags for ", keys,
                     " keys. Give each key one for each sample.");
  }
  if (has_offsets && input.offsets[0] != 0)
    throw ShapeError("the first offset is ", input.offsets[0], ". Start at 0.");
  fit(offsets_, bags + 1);
  offsets_[0] = 0;
  for (std::size_t bag = 0; bag + 1 < offsets_.size(); ++bag) {
    Index const start = offsets_[bag];
    Index const given = has_offsets ? input.offsets[bag + 1] : input.lengths[bag];
    Index const base = has_offsets ? 0 : start;
    if (given < start - base || given > total - base) {
      auto const count = static_cast<std::size_t>(samples_);
      throw ShapeError("sample ", bag % count, " of the key ", quote(input.keys[bag / count]),
                       " starts at ", start, " and has the ",
                       has_offsets ? "next offset " : "length ", given, ", among ", total,
                       " ids. Offsets must never fall, and no bag may pass the last id.");
    }
    offsets_[bag + 1] = base + given;
  }
  if (offsets_.back() == total) return;
  throw ShapeError("a lookup's bags hold ", offsets_.back(), " ids, but it has ", total,
                   ". Make them match.");
}

SHARDLIB_BODY void CheckedBags::check_ids(Tables const& tables, std::size_t feature,
                                          std::span<Index const> ids) const {
  Table const& table = tables.all()[tables.features()[feature].table];
  std::span const offsets = offsets_of(feature);
  auto const end = ids.begin() + offsets.back();
  auto const bad = std::find_if(ids.begin() + offsets.front(), end,
                                [&](Index id) { return id < 0 || id >= table.rows; });
  if (bad == end) return;
  auto const sample = std::ranges::upper_bound(offsets, bad - ids.begin()) - offsets.begin() - 1;
  throw UsageError("id ", *bad, " in sample ", sample, " of the feature ",
                   quote(tables.features()[feature].name), " is outside the table ",
                   quote(table.name), ". Use ids from 0 to ", table.rows - 1, '.');
}

SHARDLIB_BODY RequestInMessage RequestInMessage::read(std::span<Index const> message, Index at) {
  Index const* const header = message.data() + at;
  return {header[0], header[1], header[2] != 0, at};
}

SHARDLIB_BODY void RequestInMessage::write(Segments const& request, Index* message) const {
  std::ranges::copy(std::array<Index, header_words>{segments, ids, has_weights}, message + at);
  std::ranges::copy(request.starts, message + starts_at());
  std::ranges::copy(request.ids, message + ids_at());
  if (has_weights)
    std::memcpy(message + weights_at(), request.weights.data(),
                request.weights.size() * sizeof(float));
}

SHARDLIB_BODY void transpose(RoutedFeature const& feature, Segments& answers) {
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

/// One call of `route_feature`.
struct Router {
  using Tally = RoutingScratch::Tally;

  TableLayout const& layout;
  Pooling pooling;
  std::span<Index const> offsets;
  Index const* ids;
  float const* weights;
  RoutedFeature& routed;
  std::vector<Tally>& tallies;
  std::vector<Index>& slots;
  std::vector<Index>& distinct;

  [[nodiscard]] Index bags() const { return std::ssize(offsets) - 1; }
  [[nodiscard]] Index id_count() const { return offsets.back() - offsets.front(); }
  [[nodiscard]] Index block_of(Index id) const {
    return layout.block_rows < layout.rows ? id / layout.block_rows : 0;
  }
  [[nodiscard]] float share_of(Index bag) const {
    return pooling == Pooling::mean ? 1 / static_cast<float>(offsets[bag + 1] - offsets[bag]) : 1;
  }

  void route() const {
    routed.requests.resize(layout.row_blocks());
    Index const most_sums = std::min(id_count(), bags() * std::ssize(routed.requests));
    // Long bags over a large table have too few duplicates to be worth the search.
    bool const may_merge =
        pooling == Pooling::none || id_count() <= 2 * most_sums || layout.rows <= most_sums;
    if (may_merge) find_distinct();
    if (may_merge && (pooling == Pooling::none || std::ssize(distinct) <= most_sums)) {
      ask_for_rows();
    } else {
      ask_for_sums();
    }
  }

  /// Lists the distinct ids in `distinct`, and writes each id's index there to the outputs' ids.
  void find_distinct() const {
    auto const bits =
        static_cast<int>(std::bit_width(static_cast<std::uint64_t>(2 * id_count()) | 1));
    slots.assign(std::size_t{1} << bits, -1);
    distinct.clear();
    std::vector<Index>& numbers = routed.outputs.ids;
    fit(numbers, id_count());
    for (Index k = offsets.front(); Index & number : numbers) {
      Index const id = ids[k++];
      std::size_t slot = static_cast<std::uint64_t>(id) * 0x9e3779b97f4a7c15U >> (64 - bits);
      while (slots[slot] >= 0 && distinct[slots[slot]] != id)
        slot = (slot + 1) & (slots.size() - 1);
      if (slots[slot] < 0) {
        slots[slot] = std::ssize(distinct);
        distinct.push_back(id);
      }
      number = slots[slot];
    }
  }

  /// Sizes the requests from the tallies, and zeroes those so that they can serve as cursors.
  void shape_requests(bool has_weights) const {
    routed.first_answer.assign(1, 0);
    for (std::size_t block = 0; block < routed.requests.size(); ++block) {
      Tally const tally = std::exchange(tallies[block], {});
      fit(routed.requests[block].starts, tally.segments + 1);
      fit(routed.requests[block].ids, tally.ids);
      fit(routed.requests[block].weights, has_weights ? tally.ids : 0);
      routed.requests[block].starts.back() = tally.ids;
      routed.first_answer.push_back(routed.first_answer.back() + tally.segments);
    }
  }

  /// Makes a segment of each distinct id, and leaves the pooling to the sender.
  void ask_for_rows() const {
    tallies.assign(routed.requests.size(), {});
    for (Index const id : distinct) {
      Tally& tally = tallies[block_of(id)];
      tally.ids = ++tally.segments;
    }
    shape_requests(false);
    for (Index& id : distinct) {  // each becomes the number of its answer
      Index const block = block_of(id);
      Index const at = tallies[block].ids++;
      routed.requests[block].starts[at] = at;
      routed.requests[block].ids[at] = id - block * layout.block_rows;
      id = routed.first_answer[block] + at;
    }

    Segments& outputs = routed.outputs;
    Index const first = offsets.front();
    for (Index& number : outputs.ids) number = distinct[number];
    bool const is_pooled = pooling != Pooling::none;
    fit(outputs.starts, (is_pooled ? bags() : id_count()) + 1);
    for (Index row = 0; Index & start : outputs.starts)
      start = is_pooled ? offsets[row++] - first : row++;
    fit(outputs.weights, weights != nullptr || pooling == Pooling::mean ? id_count() : 0);
    for (Index bag = 0; !outputs.weights.empty() && bag < bags(); ++bag) {
      for (Index k = offsets[bag]; k < offsets[bag + 1]; ++k) {
        outputs.weights[k - first] = share_of(bag) * (weights == nullptr ? 1 : weights[k]);
      }
    }
  }

  /// Makes a segment of what each bag has in a block, so that the owners pool.
  void ask_for_sums() const {
    tallies.assign(routed.requests.size(), {});
    for (Index bag = 0; bag < bags(); ++bag) {
      for_each_run(bag, [&](Index block, Range run) {
        Tally& tally = tallies[block];
        tally.segments += std::exchange(tally.last_bag, bag) != bag ? 1 : 0;
        tally.ids += run.size();
      });
    }
    shape_requests(weights != nullptr);

    Segments& outputs = routed.outputs;
    fit(outputs.starts, bags() + 1);
    fit(outputs.ids, routed.answers());
    fit(outputs.weights, pooling == Pooling::mean ? routed.answers() : 0);
    Index sums = outputs.starts[0] = 0;
    for (Index bag = 0; bag < bags(); ++bag) {
      for_each_run(bag, [&](Index block, Range run) {
        Tally& tally = tallies[block];
        Segments& request = routed.requests[block];
        if (std::exchange(tally.last_bag, bag) != bag) {
          if (!outputs.weights.empty()) outputs.weights[sums] = share_of(bag);
          outputs.ids[sums++] = routed.first_answer[block] + tally.segments;
          request.starts[tally.segments++] = tally.ids;
        }
        Index const origin = block * layout.block_rows;
        std::transform(ids + run.begin, ids + run.end, request.ids.begin() + tally.ids,
                       [=](Index id) { return id - origin; });
        if (weights != nullptr)
          std::copy(weights + run.begin, weights + run.end, request.weights.begin() + tally.ids);
        tally.ids += run.size();
      });
      outputs.starts[bag + 1] = sums;
    }
  }

  /// Calls `visit(block, positions)` for a bag's ids: all at once if the table has one block of
  /// rows.
  template <class Visit>
  void for_each_run(Index bag, Visit visit) const {
    Range const all{offsets[bag], offsets[bag + 1]};
    if (all.empty()) return;
    if (routed.requests.size() == 1) return visit(0, all);
    for (Index k = all.begin; k < all.end; ++k) visit(block_of(ids[k]), Range{k, k + 1});
  }
};

SHARDLIB_BODY void route_feature(TableLayout const& layout, Pooling pooling,
                                 std::span<Index const> offsets, KeyedJagged const& input,
                                 RoutingScratch& scratch, RoutedFeature& routed) {
  float const* const weights = input.weights.empty() ? nullptr : input.weights.data();
  auto& [tallies, slots, distinct] = scratch;
  Router{layout, pooling, offsets, input.ids.data(), weights, routed, tallies, slots, distinct}
      .route();
}

}  // namespace shardlib::detail
