#pragma once

#include <shardlib/checkpoint/listing.hpp>

#include <map>
#include <set>

namespace shardlib::detail {

/// Finds the entry of a state that a stored name leads to, under a load's `rename` and `drop`. What
/// belongs to a tensor follows that tensor's name, and its ties.
class NameFinder {
 public:
  struct Finding {
    /// The entry's number.
    std::optional<std::size_t> entry{};
    bool is_passed_over = false;
    /// It is stored under another of its owner's names, which counts only if its own is not stored.
    bool is_by_tie = false;
  };

  explicit NameFinder(LoadOptions const& options) : options_{&options} {}

  [[nodiscard]] bool is_dropped(std::string const& name) const {
    return options_->drop && options_->drop(name);
  }
  void add(std::size_t entry, std::span<std::string const> names, Origin const& origin);
  [[nodiscard]] Finding find(std::string const& stored) const;

 private:
  [[nodiscard]] std::optional<std::string> renamed(std::string const& name) const {
    return options_->rename ? options_->rename(name) : name;
  }
  [[nodiscard]] Finding look_up(std::string const& name) const;

  LoadOptions const* options_;
  std::map<std::string, std::size_t> own_names_;
  std::map<std::string, std::size_t> other_names_;
  /// The texts that come before and after an owner's name in some entry's.
  std::set<std::pair<std::string, std::string>> patterns_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/name_finder.ipp>
#endif
