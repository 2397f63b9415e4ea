#pragma once

#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/entries.hpp>
#include <shardlib/checkpoint/quantized_rows.hpp>
#include <shardlib/checkpoint/views.hpp>
#include <shardlib/interop/c/averages.hpp>
#include <shardlib/interop/c/tensors.hpp>
#include <shardlib/interop/c/updaters.hpp>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace shardlib::detail::c {

template <>
struct Object<shardlib_state> {
  static constexpr std::string_view name = "shardlib_state";

  explicit Object(Group<Place> const& on) : group{on} {}

  /// Takes another state's group and sources, for entries that were made from its own.
  Object(Object const& other, State derived)
      : group{other.group}, sources{other.sources}, entries{std::move(derived)} {}

  void add(State const& entry, std::shared_ptr<void const> source) {
    sources.push_back(std::move(source));
    entries.add(entry);
  }

  Group<Place> group;
  /// It keeps alive what the entries refer to.
  std::vector<std::shared_ptr<void const>> sources;
  State entries;
  /// The last load's report, and the C strings that point into it: the missing names come first.
  LoadReport unmatched;
  std::vector<char const*> unmatched_names;
};

using StateObject = Object<shardlib_state>;

/// The C function that adds the `source()` of an object to a state.
template <class Handle>
int add_source(shardlib_state state, Handle handle) {
  return with(state, [&](StateObject& own) {
    auto const added = object_of(handle);
    own.add(State(added->source()), added);
  });
}

template <class T>
int add_value(shardlib_state state, char const* name, T* variable) {
  return with(state, [&](StateObject& own) {
    own.add(value(required(name, "name"), *required(variable, "variable")), nullptr);
  });
}

/// Tries each dtype from `Number` on, for the type that `replicated` and `per_rank` want.
template <int Number = 0>
State array_entry(char const* name, AnyView const& view, Memory memory, bool is_per_rank) {
  if constexpr (Number < SHARDLIB_BOOL) {
    if (view.dtype != DType{Number})
      return array_entry<Number + 1>(name, view, memory, is_per_rank);
  }
  using T = TypeOf<DType{Number}>;
  TensorView<T> const typed{static_cast<T*>(view.data), view.shape};
  return is_per_rank ? per_rank(name, typed, memory) : replicated(name, typed, memory);
}

inline int add_array(shardlib_state state, char const* name, DLTensor const* array,
                     bool is_per_rank) {
  return with(state, [&](StateObject& own) {
    required(name, "name");
    auto const device = bit_cast<std::int32_t>(required(array, "array")->device.device_type);
    bool const is_on_host = device == kDLCPU || device == kDLCUDAHost;
    AnyView const view = is_on_host ? checked_view<Cpu>(*array, quote(name))
                                    : checked_view<Place>(*array, quote(name));
    own.add(array_entry(name, view, is_on_host ? Memory::host : Place::memory, is_per_rank),
            nullptr);
  });
}

/// The view of a tensor that the caller has sharded.
struct OwnShard {
  TensorInfo tensor;
  Shard shard;

  [[nodiscard]] Listing list(ViewRequest const& request) const {
    ListedTensor entry =
        listed({tensor.name, tensor.shape, shard.dtype, pieces_of({&shard, 1}), tensor.aliases});
    entry.view = request.view.value_or(ViewChoice{});
    return {{std::move(entry)}};
  }
};

inline OwnShard own_shard(shardlib_shard const& given, std::vector<std::string> aliases) {
  std::string const name = required(given.name, "shard.name");
  Shape const shape = shape_from(given.ndim, given.shape, "the shape");
  Shard shard;
  shard.box = Box::whole(shape);
  if (given.offsets != nullptr || given.sizes != nullptr) {
    shard.box = {shape_from(given.ndim, given.offsets, "the offsets"),
                 shape_from(given.ndim, given.sizes, "the sizes")};
  }
  if (!shard.box.fits_in(shape) || given.first < 0 || given.count < 0 ||
      given.count > shard.box.numel() - given.first) {
    throw ShapeError(quote(name), " of shape ", shape, " has no ", given.count,
                     " elements from element ", given.first, " of ", shard.box,
                     ". Give a piece that lies within it.");
  }
  if (given.on_device != 0 && Place::memory != Memory::device)
    throw UsageError(quote(name), " is on a GPU, so it needs a group of GPUs.");
  shard.part = {given.first, given.first + given.count};
  shard.data = given.count == 0 ? nullptr : required(given.data, "shard.data");
  shard.dtype = dtype_named(given.dtype);
  shard.memory = given.on_device != 0 ? Memory::device : Memory::host;
  shard.primary = given.primary != 0;
  return {{name, shape, std::move(aliases)}, shard};
}

/// The C function that makes a new state of what `edit` makes of a state's entries.
inline int derive(shardlib_state state, shardlib_state* result,
                  Callback<State(State const&)> edit) {
  return with(state, [&](StateObject& own) {
    create(*required(result, "result"), own, edit(own.entries));
  });
}

/// A copy of a name, for a rule that runs after the call has returned.
inline std::string kept_name(char const* name, char const* argument) {
  return required(name, argument);
}

inline std::vector<std::string> kept_names(char const* const* names, std::size_t count,
                                           char const* argument = "parts") {
  std::vector<std::string> kept;
  for (char const* const name : list_of(names, count, argument))
    kept.push_back(kept_name(name, concat(argument, "[i]").c_str()));
  return kept;
}

/// The C function that maps a state's entries by the rule that `make_rule` returns.
template <class MakeRule>
int add_rule(shardlib_state state, MakeRule make_rule) {
  return with(state, [&](StateObject& own) { own.entries = mapped(own.entries, make_rule()); });
}

inline Rename rename_with(shardlib_rename rename, void* context) {
  return [rename, context](std::string const& name) -> std::optional<std::string> {
    if (char const* const other = rename(context, name.c_str())) return other;
    return std::nullopt;
  };
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_state_create(shardlib_group group, shardlib_state* state) {
  return with(group, [&](Group<Place> const& on) { create(*required(state, "state"), on); });
}

int shardlib_state_add_fsdp(shardlib_state state, shardlib_fsdp fsdp) {
  return add_source(state, fsdp);
}

int shardlib_state_add_optimizer(shardlib_state state, shardlib_optimizer optimizer) {
  return add_source(state, optimizer);
}

int shardlib_state_add_scaler(shardlib_state state, shardlib_scaler scaler) {
  return add_source(state, scaler);
}

int shardlib_state_add_ema(shardlib_state state, shardlib_ema ema) {
  return add_source(state, ema);
}

int shardlib_state_add_tables(shardlib_state state, shardlib_tables tables) {
  return add_source(state, tables);
}

int shardlib_state_add_updater(shardlib_state state, shardlib_updater updater) {
  return with(state, [&](StateObject& own) {
    auto const added = object_of(updater);
    own.add({added->state, value("updater.updates", added->updates)}, added);
  });
}

int shardlib_state_add_tensor(shardlib_state state, shardlib_tensor tensor) {
  return add_source(state, tensor);
}

int shardlib_state_add_integer(shardlib_state state, char const* name, int64_t* variable) {
  return add_value(state, name, variable);
}

int shardlib_state_add_double(shardlib_state state, char const* name, double* variable) {
  return add_value(state, name, variable);
}

int shardlib_state_add_replicated(shardlib_state state, char const* name, DLTensor const* array) {
  return add_array(state, name, array, false);
}

int shardlib_state_add_per_rank(shardlib_state state, char const* name, DLTensor const* array) {
  return add_array(state, name, array, true);
}

int shardlib_state_add_shard(shardlib_state state, shardlib_shard const* shard,
                             char const* const* aliases, size_t alias_count) {
  return with(state, [&](StateObject& own) {
    shardlib_shard const given = understood(*required(shard, "shard"), "shard");
    own.add(own_shard(given, kept_names(aliases, alias_count, "aliases")), nullptr);
  });
}

int shardlib_state_add_state(shardlib_state state, shardlib_state other) {
  return with(state, [&](StateObject& own) {
    if (state.id == other.id) throw UsageError("a state cannot be added to itself. Add another.");
    // States share sources but never hold each other, so that no cycle keeps one alive.
    auto const added = object_of(other);
    own.sources.insert(own.sources.end(), added->sources.begin(), added->sources.end());
    own.entries.add(added->entries);
  });
}

int shardlib_state_subset(shardlib_state state, char const* patterns, shardlib_state* result) {
  return derive(state, result,
                [&](State const& all) { return selected(all, Patterns{patterns, "patterns"}); });
}

int shardlib_state_prefixed(shardlib_state state, char const* prefix, shardlib_state* result) {
  return derive(state, result,
                [&](State const& all) { return prefixed(required(prefix, "prefix"), all); });
}

int shardlib_state_renamed(shardlib_state state, shardlib_rename rename, void* context,
                           shardlib_state* result) {
  return derive(state, result, [&](State const& all) {
    return renamed(all, rename_with(required(rename, "rename"), context));
  });
}

int shardlib_state_cast_to(shardlib_state state, int dtype, shardlib_state* result) {
  return derive(state, result, [&](State const& all) { return cast_to(dtype_named(dtype), all); });
}

int shardlib_state_viewed(shardlib_state state, int view, shardlib_state* result) {
  static_assert(SHARDLIB_FULL_VIEW == static_cast<int>(ViewKind::full));
  return derive(state, result, [&](State const& all) {
    return in_view({enumerator(view, ViewKind::full, "shardlib_view")}, all);
  });
}

int shardlib_state_block_scaled(shardlib_state state, char const* patterns, int64_t tile_rows,
                                int64_t tile_columns, shardlib_state* result) {
  return derive(state, result, [&](State const& all) {
    return block_scaled(all, Patterns{patterns, "patterns"}, {tile_rows, tile_columns});
  });
}

int shardlib_state_quantized_rows(shardlib_state state, char const* patterns, int format,
                                  shardlib_state* result) {
  static_assert(SHARDLIB_FORMAT_TORCHREC_INT4 == static_cast<int>(RowFormat::torchrec_int4));
  return derive(state, result, [&](State const& all) {
    return quantized_rows(all, enumerator(format, RowFormat::torchrec_int4, "shardlib_row_format"),
                          patterns == nullptr ? Selector{} : Patterns{patterns, "patterns"});
  });
}

int shardlib_state_rename(shardlib_state state, char const* name, char const* new_name) {
  return add_rule(state, [&] {
    return [from = kept_name(name, "name"), to = kept_name(new_name, "new_name")](Listing& all) {
      all.rename(from, to);
    };
  });
}

int shardlib_state_split(shardlib_state state, char const* name, int dim, char const* const* parts,
                         int64_t const* sizes, size_t count) {
  return add_rule(state, [&] {
    std::vector<SplitPart> to;
    for (std::string const& part : kept_names(parts, count)) {
      Index const size = sizes == nullptr ? Index{SHARDLIB_EQUAL_SHARE} : sizes[to.size()];
      to.emplace_back(part, size == SHARDLIB_EQUAL_SHARE ? std::nullopt : std::optional{size});
    }
    return [from = kept_name(name, "name"), dim, to](Listing& all) { all.split(from, dim, to); };
  });
}

int shardlib_state_join(shardlib_state state, char const* const* parts, size_t count, int dim,
                        char const* name) {
  return add_rule(state, [&] {
    return [from = kept_names(parts, count), dim, to = kept_name(name, "name")](Listing& all) {
      all.join(from, dim, to);
    };
  });
}

int shardlib_state_unstack(shardlib_state state, char const* name, int dim, char const* parts) {
  return add_rule(state, [&] {
    return [from = kept_name(name, "name"), dim, to = kept_name(parts, "parts")](Listing& all) {
      all.unstack(from, dim, to);
    };
  });
}

int shardlib_state_stack(shardlib_state state, char const* parts, int dim, char const* name) {
  return add_rule(state, [&] {
    return [from = kept_name(parts, "parts"), dim, to = kept_name(name, "name")](Listing& all) {
      all.stack(from, dim, to);
    };
  });
}

int shardlib_state_transpose(shardlib_state state, char const* name, int dim, int other_dim) {
  return add_rule(state, [&] {
    return [of = kept_name(name, "name"), dim, other_dim](Listing& all) {
      all.transpose(of, dim, other_dim);
    };
  });
}

int shardlib_state_trim(shardlib_state state, char const* name, int dim, int64_t size) {
  return add_rule(state, [&] {
    return [of = kept_name(name, "name"), dim, size](Listing& all) { all.trim(of, dim, size); };
  });
}

int shardlib_state_pad(shardlib_state state, char const* name, int dim, int64_t size) {
  return add_rule(state, [&] {
    return [of = kept_name(name, "name"), dim, size](Listing& all) { all.pad(of, dim, size); };
  });
}

int shardlib_state_destroy(shardlib_state state) { return destroy(state); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
