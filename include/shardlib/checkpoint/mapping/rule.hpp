#pragma once

#include <shardlib/checkpoint/listed_tensor.hpp>
#include <shardlib/checkpoint/mapping/name_pattern.hpp>
#include <shardlib/core/callback.hpp>

#include <optional>
#include <span>
#include <string>
#include <vector>

// Note [Rules]
// A rule names a model's tensors. What belongs to one of them, such as a moment, a count of updates
// or the choice to freeze it, is matched by its owner's name, takes the same edits, and is named
// after the result. So a rule also works on an optimizer alone.
//
// A count has no elements to cut or join. Each part of a cut tensor shows all of it, and a load
// compares them. The counts of joined tensors become replicas of one, which a save compares.

namespace shardlib::detail {

/// Applies one rule to the entries of a listing. They change only if it succeeds. See Note [Rules].
class MappingRule {
 public:
  /// A matched tensor, or a value in the form of one with no pieces.
  struct Entry {
    ListedTensor tensor;
    std::optional<HeldValue> value{};
    /// The names that patterns see: its owner's, or else its own.
    std::vector<std::string> subjects{};
    /// What those have before the names in its `Origin::Pattern`.
    std::string prefix{};
    /// What begins an error about it.
    std::string refusal{};

    /// @throws ShapeError unless it has that dimension.
    [[nodiscard]] Index extent(int dim) const;
  };

  /// One of the tensors that a cut makes.
  struct Cut {
    NamePattern const* name;
    Range range;
    /// If set, the dimension goes, and this capture of the name holds the position in it.
    std::string number{};
  };

  /// `number` is the capture of the patterns that matches only numbers, if they have one.
  MappingRule(std::vector<ListedTensor>& tensors, std::vector<ListedValue>& values,
              std::string_view verb, std::span<std::string const> patterns,
              std::string number = {});

  /// @{
  /// Call one of these, once.
  void rename(NamePattern const& to);
  void edit(Callback<void(Entry&)> change);
  void cut(int dim, Callback<std::vector<Cut>(Entry const&)> cuts_of);
  /// Joins in the order of the patterns, or, if the rule has a `number`, stacks in its order.
  void gather(int dim, NamePattern const& to);
  /// @}

 private:
  struct Match {
    /// The number of the pattern, or else the one that was captured.
    Index position;
    Captures captures;
  };

  /// The parts of one joined entry, by position.
  using Members = std::map<Index, Entry>;

  void find_subjects();
  [[nodiscard]] std::optional<Match> match(std::string const& name) const;
  [[nodiscard]] bool matches(std::span<std::string const> names) const;
  /// A match for each of its subjects. A tied tensor is one, so all of its names must match.
  [[nodiscard]] std::vector<Match> match_all(Entry const& entry) const;
  [[nodiscard]] Entry joined(Members& members, int dim) const;
  void require_complete(Members const& members, std::string const& name) const;

  /// Has `replace` append what takes the place of each matched entry, and returns all entries.
  std::vector<Entry> replace_matched(Callback<void(Entry&, std::vector<Entry>&)> replace);
  void commit(std::vector<Entry> entries);

  std::vector<ListedTensor>* tensors_;
  std::vector<ListedValue>* values_;
  std::string_view verb_;
  std::vector<NamePattern> patterns_;
  std::string number_;
  std::vector<Entry> entries_;
};

/// An entry that a view has named by hand stops following its owner.
void settle_name(Origin& origin, std::string const& name);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/mapping/rule.ipp>
#endif
