#pragma once

#include <shardlib/tensor/shard.hpp>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

/// One tensor of a state, with this rank's shards of it.
struct HeldTensor {
  /// Its own name, then its aliases.
  std::vector<std::string> names;
  Shape shape;
  DType dtype;
  /// What it is saved as.
  DType stored_dtype = dtype;
  /// Only those that have elements. Their `tensor` has the shape, but perhaps an older name.
  std::vector<Shard> shards{};
  ViewChoice view{};
  bool per_rank = false;
  /// Whether replicas might differ, so that a save should look.
  bool compares_replicas = false;
  /// A flat buffer of the local view, whose slices stay where they are.
  bool is_flat = false;
  /// What the shards point at, if the source has no such thing.
  std::shared_ptr<void const> owner{};

  [[nodiscard]] std::string const& name() const { return names.front(); }
};

/// What ranks must agree on.
std::string to_string(HeldTensor const& tensor);

/// A small value of a state.
struct HeldValue {
  std::string name;
  std::function<std::string()> text;
  /// Returns what would assign the text, so that all can be checked before any is assigned.
  /// Otherwise it throws a `FileError` whose message follows the value's name.
  std::function<std::function<void()>(std::string const&)> parse;
};

/// All that a state holds, in an order that is the same on every rank.
struct Listing {
  std::vector<HeldTensor> tensors{};
  std::vector<HeldValue> values{};

  /// A line for each entry.
  /// @throws UsageError if two have one name.
  [[nodiscard]] std::string description() const;
};

/// Groups shards by their tensors' names.
std::vector<HeldTensor> held_tensors(std::span<Shard const> shards);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/listing.ipp>
#endif
