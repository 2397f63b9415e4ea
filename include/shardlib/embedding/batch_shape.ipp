#pragma once

#include <shardlib/embedding/batch_shape.hpp>
#include <shardlib/tensor/segment_sorter.hpp>

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY void BatchShape::read(Tables const& tables, KeyedJagged const& input,
                                    Index capacity) {
  if (std::ssize(input.ids) > most_sorted) {
    throw UsageError("a lookup has ", input.ids.size(), " ids, and the most is ",
                     Index{most_sorted}, ". Use smaller micro-batches.");
  }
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
  count_bags(input);
}

SHARDLIB_BODY void BatchShape::match_keys(Tables const& tables, std::span<std::string const> keys) {
  std::size_t const unset = keys.size();
  key_of_.assign(tables.features().size(), unset);
  if (keys.empty()) return std::iota(key_of_.begin(), key_of_.end(), std::size_t{0});
  for (std::size_t key = 0; key < keys.size(); ++key) {
    auto const feature = tables.find_feature(keys[key]);
    if (feature && std::exchange(key_of_[*feature], key) == unset) continue;
    throw UsageError("a lookup has the key ", quote(keys[key]),
                     feature ? " twice" : ", which is no table's feature",
                     ". Give each feature once.");
  }
  auto const missing = std::ranges::find(key_of_, unset);
  if (missing == key_of_.end()) return;
  throw UsageError(
      "a lookup lacks the key ",
      quote(tables.features()[static_cast<std::size_t>(missing - key_of_.begin())].name),
      ". Give every feature, with empty bags if need be.");
}

SHARDLIB_BODY void BatchShape::count_bags(KeyedJagged const& input) {
  if (!input.lengths.empty() && !input.offsets.empty())
    throw UsageError("a lookup has lengths and offsets. Give one of the two.");
  Index const bags =
      input.offsets.empty() ? std::ssize(input.lengths) : std::ssize(input.offsets) - 1;
  Index const keys = std::ssize(input.keys);
  std::span const sizes = input.batch_sizes;
  if (!sizes.empty() && std::ssize(sizes) != keys) {
    throw ShapeError("a lookup has ", sizes.size(), " batch sizes for ", keys,
                     " keys. Give one for each key, or none.");
  }
  first_bags_.assign(key_of_.size() + 1, 0);
  for (std::size_t key = 0; key < input.keys.size(); ++key) {
    Index const size = sizes.empty() ? bags / keys : sizes[key];
    if (size < 0 || size > bags) {
      throw ShapeError("the key ", quote(input.keys[key]), " has the batch size ", size,
                       ", in a lookup of ", bags, " bags. Give its number of bags.");
    }
    first_bags_[key + 1] = first_bags_[key] + size;
  }
  if (first_bags_.back() == bags) return;
  if (!sizes.empty()) {
    throw ShapeError("a lookup has ", bags, " bags, but its batch sizes add up to ",
                     first_bags_.back(), ". Make them match.");
  }
  throw ShapeError("a lookup has ", bags, " bags for ", keys,
                   " keys. Give each key one for each sample, or give `batch_sizes`.");
}

SHARDLIB_BODY std::vector<Index> BatchShape::checked_offsets(KeyedJagged const& input) const {
  bool const has_offsets = !input.offsets.empty();
  Index const total = std::ssize(input.ids);
  if (has_offsets && input.offsets[0] != 0)
    throw ShapeError("the first offset is ", input.offsets[0], ". Start at 0.");
  std::vector<Index> offsets{0};
  for (std::size_t key = 0; key < input.keys.size(); ++key) {
    for (Index bag = first_bags_[key]; bag < first_bags_[key + 1]; ++bag) {
      Index const start = offsets.back();
      Index const given = has_offsets ? input.offsets[bag + 1] : input.lengths[bag];
      Index const base = has_offsets ? 0 : start;
      if (given < start - base || given > total - base) {
        throw ShapeError("sample ", bag - first_bags_[key], " of the key ", quote(input.keys[key]),
                         " starts at ", start, " and has the ",
                         has_offsets ? "next offset " : "length ", given, ", among ", total,
                         " ids. Offsets must never fall, and no bag may pass the last id.");
      }
      offsets.push_back(base + given);
    }
  }
  if (offsets.back() == total) return offsets;
  throw ShapeError("a lookup's bags hold ", offsets.back(), " ids, but it has ", total,
                   ". Make them match.");
}

SHARDLIB_BODY void BatchShape::blame(Tables const& tables, KeyedJagged const& input) const {
  std::vector<Index> const offsets = checked_offsets(input);
  for (std::size_t f = 0; f < key_of_.size(); ++f) {
    Table const& table = tables.all()[tables.features()[f].table];
    Range const bags = bags_of(f);
    for (Index bag = bags.begin; bag < bags.end && !table.open_ids; ++bag) {
      for (Index k = offsets[bag]; k < offsets[bag + 1]; ++k) {
        if (input.ids[k] >= 0 && input.ids[k] < table.rows) continue;
        throw UsageError("id ", input.ids[k], " in sample ", bag - bags.begin, " of the feature ",
                         quote(tables.features()[f].name), " is outside the table ",
                         quote(table.name), ". Use ids from 0 to ", table.rows - 1,
                         ", or give the table `open_ids`.");
      }
    }
  }
  throw UsageError(
      "a lookup's ids changed while it read them. Give `send_ids` the stream that writes them.");
}

}  // namespace shardlib::detail
