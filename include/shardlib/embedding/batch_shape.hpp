#pragma once

#include <shardlib/embedding/keyed_jagged.hpp>
#include <shardlib/embedding/tables.hpp>

#include <vector>

namespace shardlib::detail {

/// All that the host knows of a `KeyedJagged` without reading its arrays, checked against the
/// tables. Its errors are thrown on this rank alone.
class BatchShape {
 public:
  void read(Tables const& tables, KeyedJagged const& input, Index capacity);

  /// The index of a feature's key in the input.
  [[nodiscard]] std::size_t key_of(std::size_t feature) const { return key_of_[feature]; }
  [[nodiscard]] Range bags_of(std::size_t feature) const {
    return {first_bags_[key_of_[feature]], first_bags_[key_of_[feature] + 1]};
  }
  [[nodiscard]] Index bags() const { return first_bags_.back(); }

  /// Throws for the first bad offset or id of the input that was read, now in host memory. Kernels
  /// find that there is one, and this says which.
  [[noreturn]] void blame(Tables const& tables, KeyedJagged const& input) const;

 private:
  void match_keys(Tables const& tables, std::span<std::string const> keys);
  void count_bags(KeyedJagged const& input);
  [[nodiscard]] std::vector<Index> checked_offsets(KeyedJagged const& input) const;

  std::vector<std::size_t> key_of_;
  /// Each key's first bag, and then the number of bags.
  std::vector<Index> first_bags_{0};
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/batch_shape.ipp>
#endif
