#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/tensor/shard.hpp>

#include <atomic>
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
  /// Its key in a checkpoint.
  std::string name;
  /// Gives the present value.
  std::function<std::string()> text;
  /// Returns what would assign the text, so that all can be checked before any is assigned.
  /// Otherwise it throws a `FileError` whose message follows the value's name.
  std::function<std::function<void()>(std::string const&)> parse;
  /// Rank 0's text counts, and other ranks need not have the value. It holds no zero byte.
  bool is_first_ranks = false;
};

/// What all the sources and scalers of one rank of a job must know of each other.
struct RankStatus {
  /// That of the rank which has this group.
  static RankStatus& of(Lineage const& group);

  /// Sharded models whose engine gives sums.
  std::atomic<int> summing_models = 0;
  /// The weight of the micro-batch that a model has last been told of, until its gradients are
  /// cleared.
  std::atomic<float> announced_weight = 0;
  /// The same weight, which outlasts the model's step, and how many there have been.
  /// @{
  std::atomic<float> latest_weight = 0;
  std::atomic<Index> announcements = 0;
  /// @}
  /// Loss scalers that have given out their scale since it last adapted.
  std::atomic<int> lent_scales = 0;
  /// Optimizers and clippers that use any scaler.
  std::atomic<int> scaler_users = 0;
  /// A model with experts is in a backward pass of weight 0, so this rank's tokens must give them
  /// no gradient.
  std::atomic<bool> is_serving_only = false;
  /// The numbers in the job of the ranks that work on this one's micro-batches, under the sharded
  /// model that was made last.
  std::vector<int> batch_sharers;
};

/// An optimizer or a clipper, as the others that work on its source see it.
struct Consumer {
  /// The tensors that it updates, in order of address. A clipper has none.
  std::vector<TensorInfo const*> tensors;
  /// This consumer has had the present gradients.
  bool has_stepped = false;
  /// This consumer had gradients, which another's step has cleared.
  bool is_robbed = false;
};

/// Whether a model's tensor trains.
struct TensorStatus {
  /// It gets no gradient and no update.
  bool is_frozen = false;
  /// `set_frozen` has been called, so checkpoints keep `is_frozen`.
  bool was_ever_chosen = false;
  /// `set_frozen` has chosen since the last step.
  bool is_newly_set = false;
  /// A backward pass has visited its unit. Unlike its use, that is the same on every rank.
  bool is_reached = false;
};

/// Says that an entry of a state belongs to a tensor, as a moment does.
struct Ownership {
  /// The tensor that the entry belongs to.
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

  /// Something that copies the source's values again after each load, as a new average does.
  struct Follower {
    /// Tells which follower this is.
    void const* owner;
    /// Queues the copy.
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

  /// Throws if gradients that will not be unscaled may have a loss scale in them.
  /// With `is_lent`, a scale that is lent now may be in them too.
  void require_unscaled(RankStatus const& rank, bool is_lent) const;
  /// The source calls this when a backward pass begins.
  void begin_pass();
  /// Decides `awaited`, after some consumers have been marked as having stepped.
  void end_step(bool discards);
  /// The source calls this when its gradients are cleared.
  void forget_gradients();

  // What the source is.
  /// What the source's tensors are.
  Content content = Content::weights;
  /// Every use of the source calls `require_sound`.
  bool is_guarded = false;
  /// The source calls `begin_pass` and `forget_gradients`.
  bool reports_passes = false;
  /// The source's number among those of its group.
  Index number = 0;
  /// Each of its backward passes belongs to a micro-batch of the model that it steps with.
  bool follows_a_model = false;
  /// The source is one unit of a model, so the other units of its step have the same micro-batches.
  bool is_a_unit = false;
  /// Its gradients outlast a step, and nobody has checked its `primary` flags.
  bool is_callers_memory = false;
  /// Its gradients are reduced into the caller's memory, so no optimizer can reach them.
  bool has_outside_gradients = false;
  /// The source itself keeps its replicas equal, so a save need not compare them.
  bool keeps_replicas_equal = false;
  /// Some of its shards live in a home behind a cache, so no copy of them all may fit in memory.
  bool has_homes = false;
  /// The engine gives sums over a micro-batch, and not means.
  bool gives_sums = false;
  /// How many ranks work on each micro-batch together, which is 1 unless a mesh has model axes.
  int ranks_per_batch = 1;
  /// For each entry of a state that belongs to a tensor, that tensor.
  std::map<std::string, Ownership, std::less<>> ownerships;
  /// Sets of tensors that mean nothing apart, as the rows of an open table and their ids. A state
  /// shows all of a set or none, and a write fills all or touches none.
  std::vector<std::vector<TensorInfo const*>> inseparable;
  /// For an optimizer, the options that it was made with for each of its tensors, by their names.
  /// "lr" is the first base rate, which schedules and `set_rates` start from and never change.
  std::map<TensorInfo const*, std::map<std::string_view, double>> settings;
  /// For an optimizer, the rate that its schedule makes of a base rate at a step, counted from 0.
  std::function<double(double base, Index step)> schedule;
  /// Lists the small values that are saved with the source, if it has any.
  std::function<std::vector<HeldValue>()> optional_values;
  /// For an optimizer, the source that it trains.
  SourceRef const* trained = nullptr;
  /// For an offloaded model, the buffers on the GPU that passes over its shards stream through.
  std::shared_ptr<void> offload_stage;

  // Its values.
  /// Whether a write may have left the compute copies stale.
  Access access = Access::none;
  /// How many calls of `swapped_in` have other values in the source now.
  int stand_ins = 0;
  /// The tensors that a failed load has left half written.
  std::set<TensorInfo const*> spoiled;
  /// A load is writing, so spoiled tensors may be accessed.
  bool is_being_loaded = false;
  /// A load has written the source at some time.
  bool was_loaded = false;
  /// Each is told of every load.
  std::vector<Follower> followers;

  // Its gradients.
  /// The backward passes so far.
  Index passes = 0;
  /// A pass has begun since the gradients were cleared.
  bool has_gradients = false;
  /// If set, in the placement's memory, where the step reads them after `begin_access`: some rank
  /// gave a weight that is negative or not finite; and passes that the source took to weigh 1 came
  /// while a model's micro-batches had unequal weights.
  /// @{
  bool const* has_bad_weight = nullptr;
  bool const* has_ignored_weights = nullptr;
  /// @}
  /// A loss scaler had given out its scale during some pass.
  bool may_be_scaled = false;
  /// Set by `drop_scaler`, for a source that trains beside a scaled one.
  bool is_declared_unscaled = false;
  /// What has used the present gradients up.
  Spender spender = Spender::none;
  /// If set, the gradients stay until the optimizer that holds this tensor has stepped.
  TensorInfo const* awaited = nullptr;
  /// The last step cleared this tensor's gradient, which neither it nor a clipper had used.
  TensorInfo const* dropped = nullptr;
  /// The optimizers and clippers that work on the source.
  std::vector<Consumer*> consumers;
  /// Which tensors train, for a source that can freeze some.
  std::map<TensorInfo const*, TensorStatus> tensors;
  /// Collective. Comes before the source steps alone, and throws or sets `has_ignored_weights`.
  std::function<void()> compare_weights;
  /// Told on the step's stream, in the placement's memory, whether the step is skipped.
  std::function<void(bool const* is_skipped, NativeStream)> hear_verdict;

 private:
  [[noreturn]] void refuse_spoiled() const;
  [[nodiscard]] TensorInfo const* first_with_gradient(Consumer const& consumer) const;
  /// Null unless a clipper has yet to see a gradient that no optimizer has taken.
  [[nodiscard]] TensorInfo const* first_left_for_a_clipper() const;
};

namespace detail {

inline constexpr std::string_view ignored_weights_message =
    "the tables took each lookup's backward to weigh 1, but the model's micro-batches have unequal "
    "weights. Call the tables' begin_backward_pass as you do the model's.";

/// A value with this in its name is left out of a save while its text is empty, and is never
/// missing or unexpected. A source's own is given an empty text when the source loads without it.
inline constexpr std::string_view optional_mark = ".optional.";

inline bool is_optional(std::string_view name) {
  return name.find(optional_mark) != std::string_view::npos;
}

/// Follows a table's name in that of the tensor which has its open ids.
inline constexpr std::string_view open_ids_suffix = ".open_ids";

/// For a load or a transfer that would take the rows of such a table and leave its ids.
[[noreturn]] void refuse_rows_without_ids(std::string_view table);

/// Whether a tensor is frozen, as a value that is empty until `set_frozen` has been called.
/// `status` must outlive it.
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
