#pragma once

#include <shardlib/embedding/keyed_jagged.hpp>
#include <shardlib/tensor/scratch.hpp>

#include <algorithm>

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

}  // namespace shardlib::detail
