#pragma once

#include <shardlib/core/scope.hpp>
#include <shardlib/device/ragged.hpp>
#include <shardlib/tensor/scratch.hpp>

#include <algorithm>
#include <vector>

namespace shardlib::detail {

/// A formula for `for_each_row`, and not a function for `for_each`.
template <class Formula>
concept WalksRows = requires(Formula const& formula) { formula.is_aligned(); };

/// Many formulas as one, which numbers their indices end to end.
template <class Formula>
struct Joined {
  struct Part {
    Formula formula;
    Index first;
  };

  Part const* parts;
  Index count;
  bool are_all_aligned;
  Index widest_row;

  SHARDLIB_INLINE void operator()(Index i) const {
    Part const& part = part_of(i);
    part.formula(i - part.first);
  }

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_all_aligned; }
  [[nodiscard]] Index row_width() const { return widest_row; }

  template <class Pack>
  SHARDLIB_INLINE void row(Index i) const {
    Part const& part = part_of(i);
    part.formula.template row<Pack>(i - part.first);
  }

 private:
  [[nodiscard]] SHARDLIB_INLINE Part const& part_of(Index i) const {
    return parts[first_where({1, count}, [&](Index part) { return parts[part].first > i; }) - 1];
  }
};

/// Gathers formulas whose sizes change from batch to batch, so that a GPU runs them in one launch
/// however many tables and ranks there are. They must not depend on each other.
template <class Formula, class Place>
class Launches {
 public:
  void add(Formula const& formula, Index count) {
    if (count > 0) pending_.push_back({formula, count});
  }

  /// Queues all that was added, and forgets it. `stream` must be past the last run.
  void run(Group<Place> const& group, StreamRef<Place> stream) {
    Scope const forget{[this] { pending_.clear(); }};
    if constexpr (Place::memory == Memory::device) {
      // One table of an odd width should not cost the others their wide loads.
      for (bool const aligned : {true, false}) run_joined(aligned, group, stream);
    } else {
      for (auto const& [formula, count] : pending_) launch(formula, count, stream);
    }
  }

 private:
  struct Pending {
    Formula formula;
    Index count;
  };

  static bool is_aligned([[maybe_unused]] Formula const& formula) {
    if constexpr (WalksRows<Formula>) return formula.is_aligned();
    return true;
  }

  static Index row_width([[maybe_unused]] Formula const& formula) {
    if constexpr (requires { formula.row_width(); }) return formula.row_width();
    return block_size;
  }

  template <class Work>
  static void launch(Work const& work, Index count, StreamRef<Place> stream) {
    if constexpr (WalksRows<Formula>) {
      Loops<Place>::for_each_row(stream, count, work);
    } else if constexpr (requires { for_each_in(stream, work.segments, work.function); }) {
      for_each_in(stream, work.segments, work.function);
    } else {
      shardlib::for_each(stream, count, work);
    }
  }

  void run_joined(bool aligned, Group<Place> const& group, StreamRef<Place> stream) {
    parts_.host.clear();
    Index total = 0;
    Index widest = 0;
    for (auto const& [formula, count] : pending_) {
      if (is_aligned(formula) != aligned) continue;
      parts_.host.push_back({formula, std::exchange(total, total + count)});
      widest = std::max(widest, row_width(formula));
    }
    if (total == 0) return;
    launch(Joined<Formula>{parts_.upload(group, stream), std::ssize(parts_.host), aligned, widest},
           total, stream);
  }

  std::vector<Pending> pending_;
  Mirror<typename Joined<Formula>::Part, Place> parts_;
};

}  // namespace shardlib::detail
