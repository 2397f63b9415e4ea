#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/embedding/tables.hpp>

#include <span>
#include <string>
#include <vector>

namespace shardlib {

/// One rank's micro-batch of ids, in host memory: for each key, a bag for each sample. With no
/// keys, the rank has no data. Ranks may differ in their number of samples.
struct KeyedJagged {
  /// Every feature, in any order.
  std::span<std::string const> keys{};
  /// The number of ids in each bag, key by key. Give these or the `offsets`.
  std::span<Index const> lengths{};
  /// The ids of all bags, end to end.
  std::span<Index const> ids{};
  /// Optional. A number for each id, by which that id's row is multiplied.
  std::span<float const> weights{};
  /// Where each bag starts, and then the number of ids.
  std::span<Index const> offsets{};
};

namespace detail {

/// A `KeyedJagged` that has been checked against the tables.
class CheckedBags {
 public:
  /// Where a feature's bags start, and where the last ends. It has one entry for an idle rank.
  [[nodiscard]] std::span<Index const> offsets_of(std::size_t feature) const;

  [[nodiscard]] Index samples() const { return samples_; }

  /// Checks the input and copies its offsets. It throws on this rank alone.
  void read(Tables const& tables, KeyedJagged const& input, Index capacity);

 private:
  void match_keys(Tables const& tables, std::span<std::string const> keys);
  void read_offsets(KeyedJagged const& input);
  void check_ids(Tables const& tables, std::size_t feature, std::span<Index const> ids) const;

  /// For each feature, the index of its key in the input.
  std::vector<std::size_t> key_of_;
  std::vector<Index> offsets_;
  Index samples_ = 0;
};

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/keyed_jagged.ipp>
#endif
