#pragma once

#include <shardlib/embedding/routing.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>

namespace shardlib::detail {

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

SHARDLIB_BODY void Router::route(TableLayout const& layout, Pooling pooling,
                                 std::span<Index const> offsets, KeyedJagged const& input,
                                 RoutedFeature& routed) {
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
  if (may_merge && std::ssize(distinct_) <= (pooling == Pooling::none ? ids : most_sums)) {
    ask_for_rows(work);
  } else {
    ask_for_sums(work);
  }
}

SHARDLIB_BODY void Router::find_distinct(Work const& work) {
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

SHARDLIB_BODY void Router::shape_requests(Work const& work, bool has_weights) {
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

SHARDLIB_BODY void Router::ask_for_rows(Work const& work) {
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

SHARDLIB_BODY void Router::ask_for_sums(Work const& work) {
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

}  // namespace shardlib::detail
