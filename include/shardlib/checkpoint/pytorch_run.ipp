#pragma once

#include <shardlib/checkpoint/pytorch_run.hpp>
#include <shardlib/checkpoint/steps/guards.hpp>
#include <shardlib/checkpoint/steps/saved_adamw.hpp>
#include <shardlib/tensor/cast.hpp>

#include <algorithm>
#include <map>
#include <memory>
#include <utility>
#include <vector>

namespace shardlib {
namespace detail {

inline bool is_optimizers(Origin const& origin) {
  if (origin.parts.empty()) return false;
  auto const& status = origin.parts.front().status;
  return status && !status->settings.empty();
}

/// Shows a model and its moments under PyTorch's names. It leaves out the counts of updates, which
/// PyTorch keeps as floats, and only for each tensor.
struct NamedAsInPyTorch {
  State state;
  PyTorchRunOptions const* options;

  [[nodiscard]] Listing list(ViewRequest const& request) const {
    Listing const all = state.list(request);
    Listing model;
    Listing optimizer;
    for (ListedTensor const& tensor : all.tensors) {
      if (!is_optimizers(tensor.origin)) {
        model.tensors.push_back(tensor);
      } else if (!tensor.origin.parts.front().status->settings.begin()->second.contains("beta2")) {
        throw UsageError(quote(tensor.name()), " is the state of another optimizer than AdamW, ",
                         "which cannot go on from PyTorch's. Leave that one out.");
      } else if (is_floating(tensor.dtype)) {
        optimizer.tensors.push_back(tensor);
      }
    }
    for (ListedValue const& value : all.values)
      (is_optimizers(value.origin) ? optimizer : model).values.push_back(value);
    model.rename([&](std::string const& name) { return options->model + name; });
    optimizer.rename([&](std::string const& name) { return options->optimizer + "state." + name; });
    model.add(std::move(optimizer));
    return model;
  }
};

/// The steps that PyTorch has taken, for each of the model's tensors and, under null, in all.
using StepCounts = std::map<TensorInfo const*, Index>;

/// The parameter whose saved state has this first moment. A tied one has it under any one name.
inline std::optional<std::string> find_parameter(SavedAdamW const& saved,
                                                 ListedTensor const& moment) {
  std::optional<std::string> found = saved.parameter_of(moment.name());
  if (auto const& pattern = moment.origin.pattern) {
    for (std::size_t i = 0; !found && i < pattern->owner_names.size(); ++i)
      found = saved.parameter_of(pattern->with(pattern->owner_names[i]));
  }
  return found;
}

/// Reads the counts, and compares the settings. What the files lack is left for the load to name.
inline StepCounts check_optimizer(Listing const& listing, SavedAdamW const& saved,
                                  PyTorchRunOptions const& options) {
  StepCounts counts;
  std::vector<std::pair<std::string, Origin::Part const*>> resumed;
  for (ListedTensor const& tensor : listing.tensors) {
    if (!is_optimizers(tensor.origin)) continue;
    Index& most = counts[nullptr];
    std::optional<std::string> const parameter = find_parameter(saved, tensor);
    if (!parameter || (options.drop && options.drop(tensor.name()))) continue;
    Index const steps = saved.steps_of(*parameter);
    most = std::max(most, steps);
    for (Origin::Part const& part : tensor.origin.parts) {
      resumed.emplace_back(*parameter, &part);
      if (counts.try_emplace(part.owner, steps).first->second == steps) continue;
      throw FileError(quote(*parameter), " has taken ", steps, " steps, and another part of ",
                      quote(part.owner->name), " has taken ", counts[part.owner],
                      ". Keep them in tensors of their own.");
    }
  }
  for (auto const& [parameter, part] : resumed)
    saved.require_same_updates(parameter, *part->status, part->owner, counts.at(nullptr),
                               options.may_differ);
  if (!counts.empty()) return counts;
  throw UsageError("the state to resume has no AdamW. Add it, or read the weights with `load`.");
}

inline void write_counts(AnyGroup const& group, Listing const& resumed, StepCounts const& counts) {
  Listing listing;
  for (SourceRef const& source : resumed.sources()) {
    if (!source.status()->settings.empty()) listing.add(State{source}.list({group}));
  }
  auto const owner_of = [](ListedTensor const& tensor) {
    return tensor.origin.parts.front().owner;
  };
  std::vector<ListedTensor const*> written;
  for (ListedTensor const& tensor : listing.tensors) {
    if (!is_floating(tensor.dtype) && counts.contains(owner_of(tensor))) written.push_back(&tensor);
  }
  writing(group, listing, written, [&] {
    for (ListedTensor const* const count : written)
      group.copy(count->pieces.front().data, &counts.at(owner_of(*count)), sizeof(Index));
    group.synchronize();
  });
}

}  // namespace detail

SHARDLIB_BODY Index resume_from_pytorch(AnyGroup const& group, TensorFiles const& files,
                                        State const& state, PyTorchRunOptions const& options) {
  constexpr std::string_view what = "the run to resume";
  State const named = detail::NamedAsInPyTorch{state, &options};
  Listing const listing = detail::agreed_listing(what, group, named);
  std::unique_ptr<detail::SavedAdamW> saved;
  detail::StepCounts counts;
  group.host().together(what, [&] {
    saved = std::make_unique<detail::SavedAdamW>(files, options.optimizer, options.parameters);
    counts = detail::check_optimizer(listing, *saved, options);
  });
  Index const steps = counts.at(nullptr);
  group.host().agree(what, detail::concat("a run of ", steps, " steps"));

  std::string const moments = options.optimizer + "state.";
  std::string const groups = options.optimizer + "param_groups.";
  auto const to_state = [&](std::string const& stored) -> std::optional<std::string> {
    bool const is_wanted = stored.starts_with(moments)
                               ? !stored.ends_with(".step")
                               : stored.starts_with(options.model) && !stored.starts_with(groups);
    if (!is_wanted || (options.drop && options.drop(stored))) return std::nullopt;
    return saved->named(stored);
  };
  detail::load_with_remedy(group, files, named, {.rename = to_state, .drop = options.drop},
                           "Check `model` and any `parameters`, put `renamed` or `mapped` around "
                           "the state, or pass names over with `drop`.");
  detail::write_counts(group, listing, counts);
  return steps;
}

}  // namespace shardlib
