#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/tensor/shard.hpp>

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

// Note [Source status]
// Optimizers, clippers, averages and checkpoints each borrow a source, and do not know of each
// other. The status is the one place where they meet, so that none acts on what another has used up
// or spoiled. It lives on the host, and only collective calls change it, so every rank refuses
// alike.

namespace shardlib {

class SourceRef;

/// A small value of a state.
struct HeldValue {
  std::string name;
  std::function<std::string()> text;
  /// Returns what would assign the text, so that all can be checked before any is assigned.
  /// Otherwise it throws a `FileError` whose message follows the value's name.
  std::function<std::function<void()>(std::string const&)> parse;
  /// Rank 0's text counts, and other ranks need not have the value. It holds no zero byte.
  bool is_first_ranks = false;
};

/// An optimizer or a clipper, as the others that work on its source see it.
struct Consumer {
  /// Those that it updates, in order of address.
  std::vector<TensorInfo const*> tensors;
  /// It has had the present gradients.
  bool has_stepped = false;
  /// It had gradients, which another's step has cleared.
  bool is_robbed = false;
};

/// Whether a model's tensor trains.
struct TensorStatus {
  bool is_frozen = false;
  bool was_ever_chosen = false;
  /// `set_frozen` has chosen since the last step.
  bool is_newly_set = false;
  /// A backward pass has visited its unit. Unlike its use, that is the same on every rank.
  bool is_reached = false;
};

/// Says that an entry of a state belongs to a tensor, as a moment does.
struct Ownership {
  TensorInfo const* owner;
  /// Where the owner's name starts in the entry's.
  std::size_t at = 0;
};

/// What has happened to a source, for all that work on it. See Note [Source status].
struct SourceStatus {
  /// What a source's tensors are, where that decides whether a cast may round them.
  enum class Content : std::uint8_t { weights, copies_of_weights, optimizer_state };
  /// Whether a caller may have written the masters since the compute copies were made.
  enum class Access : std::uint8_t { none, after_a_clip, open };
  /// What has used the gradients up, although they are not cleared.
  enum class Spender : std::uint8_t { none, clipper, outside_writer };

  struct Follower {
    void const* owner;
    std::function<void(NativeStream)> after_load;
  };

  /// Throws while a failed load has left any tensor half written.
  void require_sound() const {
    if (!spoiled.empty() && !is_being_loaded) refuse_spoiled();
  }
  /// Throws inside `swapped_in`, whose end would undo what `verb` does.
  void require_own_weights(std::string_view verb) const;

  /// Throws if a pass would add to gradients that have been used.
  void require_unspent() const;

  /// For gradients that will not be unscaled.
  /// @param is_lent Whether a scale that is lent now may be in them.
  void require_unscaled(Family const& family, bool is_lent) const;
  void begin_pass();
  /// After some consumers have been marked as having stepped. Sets `awaited`.
  void end_step(bool discards);
  void forget_gradients();

  // What the source is.
  Content content = Content::weights;
  /// Every use of it calls `require_sound`.
  bool is_guarded = false;
  /// It calls `begin_pass` and `forget_gradients`.
  bool reports_passes = false;
  /// Among those of its group.
  Index number = 0;
  /// Each of its backward passes belongs to a micro-batch of the model that it steps with.
  bool follows_a_model = false;
  /// Its gradients outlast a step, and nobody has checked its `primary` flags.
  bool is_callers_memory = false;
  bool keeps_replicas_equal = false;
  bool gives_sums = false;
  std::map<std::string, Ownership, std::less<>> ownerships;
  std::function<std::vector<HeldValue>()> optional_values;
  /// For an optimizer, the source that it trains.
  SourceRef const* trained = nullptr;

  // Its values.
  Access access = Access::none;
  int stand_ins = 0;
  std::set<TensorInfo const*> spoiled;
  bool is_being_loaded = false;
  bool was_loaded = false;
  std::vector<Follower> followers;

  // Its gradients.
  Index passes = 0;
  bool has_gradients = false;
  /// Passes that it took to weigh 1 came while a model's micro-batches had unequal weights.
  bool has_ignored_weights = false;
  /// A loss scaler had given out its scale during some pass.
  bool may_be_scaled = false;
  /// By `drop_scaler`, for a source that trains beside a scaled one.
  bool is_declared_unscaled = false;
  Spender spender = Spender::none;
  /// If set, the gradients stay for the optimizer that holds this.
  TensorInfo const* awaited = nullptr;
  /// The last step cleared this tensor's gradient, which neither it nor a clipper had used.
  TensorInfo const* dropped = nullptr;
  std::vector<Consumer*> consumers;
  std::map<TensorInfo const*, TensorStatus> tensors;
  /// Told on the step's stream, in the placement's memory, whether the step is skipped.
  std::function<void(bool const* is_skipped, NativeStream)> hear_verdict;

 private:
  [[noreturn]] void refuse_spoiled() const;
  [[nodiscard]] TensorInfo const* first_with_gradient(Consumer const& consumer) const;
  /// Null unless a clipper has yet to see a gradient that no optimizer has taken.
  [[nodiscard]] TensorInfo const* first_left_for_a_clipper() const;
};

namespace detail {

/// A value with this in its name is left out of a save while its text is empty, and is never
/// missing or unexpected. A source's own is given an empty text when the source loads without it.
inline constexpr std::string_view optional_mark = ".optional.";

inline bool is_optional(std::string_view name) {
  return name.find(optional_mark) != std::string_view::npos;
}

/// Empty until `set_frozen` has been called. `status` must outlive it.
HeldValue frozen_value(std::string name, TensorStatus& status);

/// Comes before a source's collective call, which would match that of a source with equal shapes.
template <class Place>
void imply_source(Group<Place> const& group, Group<Place> const& home, Index number) {
  if (group.size() > 1 && home.lineage().sources() > 1)
    group.imply("work on one of several models or sets of tables", number);
}

inline std::shared_ptr<SourceStatus> guarded_status() {
  auto status = std::make_shared<SourceStatus>();
  status->is_guarded = true;
  return status;
}

std::shared_ptr<SourceStatus> status_at(Family& family, void const* source);

/// A user's source has none of its own, so its group keeps one for as long as anything uses it.
template <class Source>
std::shared_ptr<SourceStatus> status_for(Source& source) {
  if constexpr (requires { std::shared_ptr<SourceStatus>{source.status()}; }) {
    return source.status();
  } else if constexpr (requires { source.group().lineage(); }) {
    return status_at(source.group().lineage().family(), &source);
  } else {
    return std::make_shared<SourceStatus>();
  }
}

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/source_status.ipp>
#endif
