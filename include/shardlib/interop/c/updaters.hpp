#pragma once

#include <shardlib/interop/c/optimizer_options.hpp>
#include <shardlib/interop/c/scalers.hpp>
#include <shardlib/interop/c/sharded_model.hpp>
#include <shardlib/interop/c/zeros.hpp>
#include <shardlib/optim/clip.hpp>

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace shardlib::detail::c {

/// A model's parameters, parted into the run of each tensor.
inline std::vector<std::span<Parameter const>> pieces_by_tensor(std::span<Parameter const> all) {
  std::vector<std::span<Parameter const>> runs;
  for (auto first = all.begin(); first != all.end(); first += std::ssize(runs.back())) {
    runs.emplace_back(first, std::find_if(first, all.end(), [&](Parameter const& each) {
                        return each.master.tensor != first->master.tensor;
                      }));
  }
  return runs;
}

/// fp32 arrays that are sharded like a model's masters. It is a `ShardSource`, of "TENSOR.ROLE".
class UpdaterState {
 public:
  using Place = c::Place;

  /// Collective.
  UpdaterState(ShardedModelBase<Place> const& model, std::span<std::string const> roles)
      : model_{&model} {
    constexpr Index alignment = 64;
    auto const tensors = pieces_by_tensor(model.parameters());
    auto const room_for = [](std::span<Parameter const> pieces) {
      Index count = 0;
      for (Parameter const& piece : pieces) count += piece.master.part.size();
      return round_up(count, alignment);
    };
    Index count = 0;
    for (std::span const pieces : tensors) count += room_for(pieces) * std::ssize(roles);
    Memory const memory = tensors.empty() ? Place::memory : tensors.front().front().master.memory;
    auto* array = static_cast<float*>(
        memory_
            .emplace(model.group(), bytes_of(count, DType::float32), memory, "an updater's state")
            .data());
    for (std::span const pieces : tensors) {
      for (std::string const& role : roles)
        list(pieces, role, std::exchange(array, array + room_for(pieces)));
    }
    status_->content = SourceStatus::Content::optimizer_state;
    status_->optional_values = [this] { return frozen_values(); };
  }

  /// Tensor by tensor, then role by role, and then piece by piece.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  /// The host waits for every write, so there is nothing to order a stream after.
  void begin_access(StreamRef<Place> /*stream*/) const {}
  void end_write(StreamRef<Place> stream) const { model_->group().synchronize(stream); }
  [[nodiscard]] bool has_pending_gradients() const { return model_->has_pending_gradients(); }
  [[nodiscard]] std::shared_ptr<SourceStatus> const& status() const { return status_; }

 private:
  /// Lists one role's state of a tensor, whose pieces follow each other in `array`.
  void list(std::span<Parameter const> pieces, std::string const& role, float* array) {
    TensorInfo const* const owner = pieces.front().master.tensor;
    infos_.push_back({owner->name + '.' + role, owner->shape});
    status_->ownerships[infos_.back().name] = {owner};
    for (Parameter const& piece : pieces) {
      Shard& shard = shards_.emplace_back(piece.master);
      shard.tensor = &infos_.back();
      shard.data = std::exchange(array, array + shard.part.size());
    }
  }

  /// What `set_frozen` has chosen is saved with the updater, as it is with an optimizer.
  [[nodiscard]] std::vector<HeldValue> frozen_values() const {
    std::string const before = concat("updater", optional_mark, "frozen.");
    auto& statuses = model_->status()->tensors;
    std::vector<HeldValue> values;
    for (std::span const pieces : pieces_by_tensor(model_->parameters())) {
      TensorInfo const* const tensor = pieces.front().master.tensor;
      auto const known = statuses.find(tensor);
      if (known == statuses.end()) continue;
      values.push_back(frozen_value(before + tensor->name, known->second));
      status_->ownerships[values.back().name] = {tensor, before.size()};
    }
    return values;
  }

  ShardedModelBase<Place> const* model_;
  std::optional<Zeros> memory_;
  std::deque<TensorInfo> infos_;
  std::vector<Shard> shards_;
  std::shared_ptr<SourceStatus> status_ = std::make_shared<SourceStatus>();
};

struct ScaleGradient {
  float* gradient;
  float factor;
  SHARDLIB_HOST_DEVICE void operator()(Index i) const { gradient[i] *= factor; }
};

inline std::vector<std::string> updater_roles(ShardedModelBase<Place> const& model,
                                              std::span<char const* const> names) {
  if (names.size() > SHARDLIB_MAX_STATES) {
    throw UsageError("an updater cannot keep ", names.size(), " arrays of state. Use at most ",
                     SHARDLIB_MAX_STATES, '.');
  }
  for (Parameter const& each : model.parameters()) {
    if (each.master.dtype == DType::float32 && each.gradient_dtype == DType::float32) continue;
    throw UsageError(
        "an updater needs float32 masters and gradient shards. Leave the model's "
        "master_dtype and gradient_dtype zero.");
  }
  std::vector<std::string> roles;
  for (char const* const role : names) {
    if (std::ranges::count(roles, required(role, "state_names[i]")) > 0)
      throw UsageError("two arrays of state are called ", quote(role), ". Rename one.");
    roles.emplace_back(role);
  }
  return roles;
}

/// A step around the caller's formula. It is one call, so that no part of it can be forgotten.
template <>
struct Object<shardlib_updater> {
  static constexpr std::string_view name = "shardlib_updater";

  /// Collective.
  Object(std::shared_ptr<Fsdp> of, std::span<std::string const> roles, ClipOptions const& clip)
      : fsdp{std::move(of)},
        state{source(), roles},
        clip_{clip},
        meter_{source(), ClipOptions{0, clip.kind, clip.error_if_nonfinite}},
        is_used_(source().parameters().size(), 1) {
    for (Parameter const& parameter : source().parameters()) {
      Shard const& master = parameter.master;
      shardlib_parameter& made = all_.emplace_back();
      made.id = fsdp->info.find(master.tensor->name).value_or(TensorId{}).index;
      made.shard = &masters_.emplace_back(c_shard(master));
      made.count = master.part.size();
      made.weights = static_cast<float*>(master.data);
      made.gradient = static_cast<float const*>(parameter.gradient);
    }
    auto moment = state.shards().begin();
    std::span<shardlib_parameter> rest = all_;
    for (std::span const pieces : pieces_by_tensor(source().parameters())) {
      for (std::size_t k = 0; k < roles.size(); ++k) {
        for (shardlib_parameter& made : rest.first(pieces.size()))
          made.state[k] = static_cast<float*>((moment++)->data);
      }
      rest = rest.subspan(pieces.size());
    }
    used_.reserve(all_.size());
  }

  [[nodiscard]] ShardedModelBase<Place>& source() const { return fsdp->source(); }
  [[nodiscard]] Clipper<Place, ClipOptions>& scaled() { return meter_; }

  /// Collective.
  StepReport step(shardlib_update update, void* context, StreamRef<Place> stream) {
    source().status()->require_own_weights("step");
    StepReport report{};
    try {
      report = meter_(stream).read();
    } catch (NumericError const&) {
      source().clear_gradients(stream);  // as a step that is skipped with no error does
      throw;
    }
    if (!report.skipped) {
      report.clip_factor = clip_.factor(report.grad_norm);
      list_used(static_cast<float>(report.clip_factor / (report.total_weight * report.loss_scale)),
                stream);
      update(context, used_.data(), used_.size(), ++updates, stream.native());
    }
    source().end_write(stream);
    source().clear_gradients(stream);
    state.end_write(stream);
    report.updates = updates;
    return report;
  }

  std::shared_ptr<Fsdp> fsdp;
  std::shared_ptr<Object<shardlib_scaler>> scaler;
  UpdaterState state;
  Index updates = 0;

 private:
  /// Lists the tensors that have a gradient, and multiplies each such sum by `factor`.
  void list_used(float factor, StreamRef<Place> stream) {
    std::span const parameters = source().parameters();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].is_used != nullptr)
        Place::copy(&is_used_[i], parameters[i].is_used, 1, stream);
    }
    source().group().synchronize(stream);
    used_.clear();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (is_used_[i] == 0) continue;
      used_.push_back(all_[i]);
      shardlib::for_each(stream, all_[i].count,
                         ScaleGradient{static_cast<float*>(parameters[i].gradient), factor});
    }
    source().group().synchronize(stream);  // offloaded shards may be updated by the host
  }

  ClipOptions clip_;
  /// It only measures. The clip joins the division by the total weight, which saves a pass.
  Clipper<Place, ClipOptions> meter_;
  std::vector<std::uint8_t> is_used_;
  std::deque<shardlib_shard> masters_;
  std::vector<shardlib_parameter> all_;
  std::vector<shardlib_parameter> used_;
};

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_updater_create(shardlib_fsdp fsdp, shardlib_updater_options const* options,
                            shardlib_updater* updater) {
  constexpr std::string_view what = "the set-up of an updater";
  return guarded([&] {
    auto const owner = object_of(fsdp);
    Group<Place> const& group = owner->source().group();
    ClipOptions clip;
    auto const roles = together(group, what, [&] {
      required(updater, "updater");
      shardlib_updater_options const given = or_zeros(options);
      clip = clip_options(&given.clip);
      clip.validate();
      return updater_roles(owner->source(),
                           list_of(given.state_names, given.state_count, "options.state_names"));
    });
    group.host().agree(what, concat("max_norm ", clip.max_norm, "\nthe state ", join(roles)));
    create(*updater, owner, roles, clip);
  });
}

int shardlib_updater_step(shardlib_updater updater, shardlib_update update, void* context,
                          void* stream, shardlib_step_report* report) {
  return with(updater, [&](auto& own) {
    StepReport const found = own.step(required(update, "update"), context,
                                      CallStream{own.source().group(), stream}.get());
    if (report != nullptr) *report = c_report(found);
  });
}

int shardlib_updater_discard(shardlib_updater updater, void* stream) {
  return with_source(updater, stream, [](auto& model, auto on) { model.clear_gradients(on); });
}

int shardlib_updater_use_scaler(shardlib_updater updater, shardlib_scaler const* scaler) {
  return use_scaler(updater, scaler);
}

int shardlib_updater_destroy(shardlib_updater updater) { return destroy(updater); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
