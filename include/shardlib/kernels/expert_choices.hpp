#pragma once

#include <shardlib/kernels/tokens.hpp>

#include <cstdint>

// The kernels before and after the sort that routes tokens to experts.

namespace shardlib::detail {

/// One of a token's experts. A token's choices are kept in order of expert.
struct ExpertChoice {
  /// The rank that has the expert, and the row that the token has there.
  std::int32_t owner;
  std::int32_t landed;
  /// Its place when all this rank's choices are sorted.
  std::int32_t sorted;
  /// Its place among the ids, and so among the weights.
  std::int32_t given;
};

/// Writes the keys and the values to sort.
struct KeyChoices {
  TokenIds ids;
  Index experts;
  std::int32_t const* key_of_expert;
  /// For an id that names no expert.
  std::int32_t bad_key;
  std::int32_t* keys;
  std::int32_t* values;

  SHARDLIB_HOST_DEVICE void operator()(Index given) const {
    Index const id = ids[given];
    keys[given] = id >= 0 && id < experts ? key_of_expert[id] : bad_key;
    values[given] = static_cast<std::int32_t>(given);
  }
};

/// Finds, for each key of one owner, what to add to a choice's sorted place to get its row there.
/// A key is `turn * ranks + owner`, and each rank has a count for every key and one more.
struct LandKeys {
  Index turns;
  Index ranks;
  Index rank;
  Index alignment;
  std::int32_t const* counts;
  std::int32_t* shifts;

  SHARDLIB_HOST_DEVICE void operator()(Index owner) const {
    Index const pitch = turns * ranks + 1;
    Index landed = 0;
    Index sorted = 0;
    for (Index first = 0; first < turns * ranks; first += ranks) {
      Index shift = 0;
      for (Index other = 0; other < ranks; ++other) {
        if (other == rank) shift += landed;
        if (other == owner) shift -= sorted;
        landed += round_up<Index>(counts[other * pitch + first + owner], alignment);
        sorted += counts[rank * pitch + first + other];
      }
      shifts[first + owner] = static_cast<std::int32_t>(shift);
    }
  }
};

/// Files each sorted choice under its token.
struct FileChoices {
  TokenIds ids;
  Index top_k;
  int ranks;
  std::int32_t const* key_of_expert;
  std::int32_t const* shifts;
  std::int32_t const* sorted_values;
  ExpertChoice* choices;

  SHARDLIB_HOST_DEVICE void operator()(Index sorted) const {
    std::int32_t const given = sorted_values[sorted];
    Index const id = ids[given];
    Index const first = given - given % top_k;
    Index place = first;
    for (Index other = first; other < first + top_k; ++other) {
      if (ids[other] < id || (ids[other] == id && other < given)) ++place;
    }
    std::int32_t const key = key_of_expert[id];
    auto const from = static_cast<std::int32_t>(sorted);
    choices[place] = {key % ranks, from + shifts[key], from, given};
  }
};

}  // namespace shardlib::detail
