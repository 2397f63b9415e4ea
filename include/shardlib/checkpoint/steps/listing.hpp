#pragma once

#include <shardlib/checkpoint/options.hpp>
#include <shardlib/tensor/source_ref.hpp>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

/// How the name of an entry is made from that of a tensor: "adamw.updates.NAME", or "NAME.exp_avg".
struct NamePattern {
  std::string before;
  /// The tensor's name, then its aliases.
  std::vector<std::string> owner_names;
  std::string after;

  [[nodiscard]] std::string with(std::string_view owner) const {
    return concat(before, owner, after);
  }
  /// The owner's name within `name`, if that has this pattern.
  [[nodiscard]] std::optional<std::string> owner_in(std::string_view name) const;
};

/// What an entry of a state was in its source, whatever it is called now.
struct Origin {
  std::shared_ptr<SourceStatus> status{};
  /// Set if it belongs to a tensor.
  TensorInfo const* owner = nullptr;
  std::optional<NamePattern> pattern{};
  /// What a rename that left the pattern alone would have called it.
  std::vector<std::string> plain_names{};
  std::optional<SourceRef> source{};

  /// The entry's new name. It follows its owner's wherever `rename` leaves its own as it is.
  std::optional<std::string> follow(std::string const& name, Rename const& rename);
};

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
  /// The source's own description.
  TensorInfo const* info = nullptr;
  Origin origin{};
  std::size_t tensors_in_source = 0;
  /// It is no weight, so a cast would change the run.
  bool is_exact = false;

  [[nodiscard]] std::string const& name() const { return names.front(); }
  [[nodiscard]] TensorInfo const* original() const { return info; }
};

/// Whether its source can refuse all use after a load that failed midway.
inline bool is_guarded(HeldTensor const& tensor) {
  return tensor.origin.status && tensor.origin.status->is_guarded;
}

/// What ranks must agree on.
std::string to_string(HeldTensor const& tensor);

struct ListedValue : HeldValue {
  Origin origin{};
};

/// All that a state holds, in an order that is the same on every rank.
struct Listing {
  std::vector<HeldTensor> tensors{};
  std::vector<ListedValue> values{};

  [[nodiscard]] std::vector<SourceRef> sources() const;

  /// A line for each entry.
  /// @throws UsageError if two have one name.
  [[nodiscard]] std::string description() const;
};

/// Groups shards by their tensors' names.
std::vector<HeldTensor> held_tensors(std::span<Shard const> shards);

/// Adds what the status knows of a source's entries.
void annotate(Listing& listing, std::shared_ptr<SourceStatus> const& status);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/listing.ipp>
#endif
