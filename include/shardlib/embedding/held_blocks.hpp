#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/embedding/gradient_index.hpp>

#include <algorithm>
#include <list>
#include <span>
#include <vector>

namespace shardlib::detail {

/// The blocks of tables that one rank holds, with the gradient of each and the optimizer that has
/// claimed it. No call communicates, except through a hook.
template <class Place>
class HeldBlocks {
 public:
  void add(RowShard const& block) {
    shards_.push_back(block.weights);
    blocks_.push_back(block);
    states_.push_back({{block.stored_rows(), block.weights.box.sizes[1]}});
  }
  /// Lists a shard that is no block. It comes after the last `add`.
  void list(Shard const& shard) { shards_.push_back(shard); }

  [[nodiscard]] std::size_t size() const { return blocks_.size(); }
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  [[nodiscard]] std::span<RowShard const> row_shards() const { return blocks_; }
  [[nodiscard]] GradientLog<Place>& log(std::size_t block) { return states_[block].log; }
  [[nodiscard]] RowGradient gradient(std::size_t block) const {
    return states_[block].log.gradient();
  }
  [[nodiscard]] bool is_claimed(std::size_t block) const { return states_[block].claim != nullptr; }
  [[nodiscard]] bool awaits_step(std::size_t block) const {
    return is_claimed(block) && !is_set(*states_[block].claim);
  }

  /// Whether some optimizer updates in backward, and whether some waits for a step.
  /// @{
  [[nodiscard]] bool has_hooks() const { return std::ranges::any_of(claims_, is_set); }
  [[nodiscard]] bool awaits_steps() const { return !std::ranges::all_of(claims_, is_set); }
  /// @}

  Scope claim(std::span<TensorInfo const* const> tables, BackwardHook<Place> hook) {
    auto const is_wanted = [&](std::size_t i) {
      return std::ranges::count(tables, shards_[i].tensor) > 0;
    };
    for (std::size_t i = 0; i < size(); ++i) {
      if (!is_wanted(i) || !is_claimed(i)) continue;
      throw UsageError("the table ", quote(shards_[i].tensor->name),
                       " already has an optimizer. Give each its own tables with `only`.");
    }
    auto const made = claims_.insert(claims_.end(), std::move(hook));
    for (std::size_t i = 0; i < size(); ++i) {
      if (is_wanted(i)) states_[i].claim = &*made;
    }
    return Scope{[this, made] {
      for_each_of(*made, [](State& state) {
        state.log.clear();
        state.claim = nullptr;
      });
      claims_.erase(made);
    }};
  }

  /// Makes every block's gradient ready for work on `stream`.
  void index(Group<Place> const& group, StreamRef<Place> stream) {
    if (std::ranges::all_of(states_, [](State const& state) { return state.log.is_indexed(); }))
      return;
    index_if(group, stream, [](State const& /*state*/) { return true; });
  }

  /// The exact number of a block's touched rows, after `index`. The host waits for `stream`.
  [[nodiscard]] Index count_touched(Group<Place> const& group, std::size_t block,
                                    StreamRef<Place> stream) const {
    return index_.count_touched(group, states_[block].log, stream);
  }

  /// Gives each hook the gradients of its blocks, and then drops them.
  void call_hooks(Group<Place> const& group, double const* weight, StreamRef<Place> stream) {
    index_if(group, stream,
             [](State const& state) { return state.claim != nullptr && is_set(*state.claim); });
    for (BackwardHook<Place> const& hook : claims_) {
      if (!hook) continue;
      hook(stream, weight);
      for_each_of(hook, [](State& state) { state.log.clear(); });
    }
  }

  void clear_gradients() {
    for (State& state : states_) state.log.clear();
  }

  [[nodiscard]] std::size_t gradient_bytes() const {
    std::size_t bytes = index_.bytes();
    for (State const& state : states_) bytes += state.log.bytes();
    return bytes;
  }

  /// A hash of the first few rows that have gradients, which any optimizer would change. It is 0 on
  /// a GPU, whose rows the host cannot read without waiting.
  [[nodiscard]] std::uint64_t sample_rows() const {
    std::uint64_t hash = 0;
    for (std::size_t i = 0; Place::memory == Memory::host && i < size(); ++i) {
      RowGradient const touched = gradient(i);
      auto const* const rows = static_cast<char const*>(shards_[i].data);
      std::size_t const bytes = bytes_of(shards_[i].box.sizes[1], shards_[i].dtype);
      for (Index k = 0; k < std::min<Index>(touched.count, 8); ++k)
        hash = mix(hash, hash_text({rows + touched.rows[k] * bytes, bytes}));
    }
    return hash;
  }

 private:
  struct State {
    GradientLog<Place> log;
    /// One of `claims_`, or null if no optimizer wants the gradient.
    BackwardHook<Place> const* claim = nullptr;
  };

  static bool is_set(BackwardHook<Place> const& hook) { return hook != nullptr; }

  template <class Predicate>
  void index_if(Group<Place> const& group, StreamRef<Place> stream, Predicate is_wanted) {
    chosen_.clear();
    for (State& state : states_) {
      if (!state.log.empty() && is_wanted(state)) chosen_.push_back(&state.log);
    }
    index_.build(group, chosen_, stream);
  }

  template <class Visit>
  void for_each_of(BackwardHook<Place> const& claim, Visit visit) {
    for (State& state : states_) {
      if (state.claim == &claim) visit(state);
    }
  }

  // These three have an element for each block.
  std::vector<Shard> shards_;
  std::vector<RowShard> blocks_;
  std::vector<State> states_;
  /// An empty hook for each optimizer that takes steps, and the hook of each other one.
  std::list<BackwardHook<Place>> claims_;
  GradientIndex<Place> index_;
  std::vector<GradientLog<Place>*> chosen_;
};

}  // namespace shardlib::detail
