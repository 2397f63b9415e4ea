#pragma once

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/run_folder.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/interop/c/states.hpp>

#include <filesystem>
#include <string>
#include <utility>

namespace shardlib::detail::c {

/// Adds the caller's files, in place of any that have their names.
inline void add_files(SideFiles& files, shardlib_file const* given, std::size_t count) {
  for (shardlib_file const& file : list_of(given, count, "options.files")) {
    std::span const bytes = list_of(static_cast<char const*>(file.data), file.bytes, "file.data");
    files[required(file.name, "file.name")].assign(bytes.begin(), bytes.end());
  }
}

inline SaveOptions converted(shardlib_save_options const& given) {
  SaveOptions options;
  add_files(options.files, given.files, given.file_count);
  take(options.staging_bytes, given.staging_bytes);
  return options;
}

inline LoadOptions converted(shardlib_load_options const& given) {
  LoadOptions options;
  take(options.strict, given.strict);
  take(options.verify_first, given.verify_first);
  take(options.staging_bytes, given.staging_bytes);
  if (given.rename != nullptr) options.rename = rename_with(given.rename, given.context);
  if (given.drop != nullptr) {
    options.drop = [picks = Patterns{given.drop, "options.drop"}](std::string const& name) {
      return picks({name, {}});
    };
  }
  return options;
}

inline ExportOptions converted(shardlib_export_options const& given) {
  ExportOptions options;
  if (given.files_from != nullptr) {
    ModelFiles copied = read_model_files(given.files_from);
    options.files = std::move(copied.files);
    options.nested_files = std::move(copied.nested_files);
  }
  add_files(options.files, given.files, given.file_count);
  take(options.aliases, given.aliases);
  take(options.replaces_other_model, given.replaces_other_model);
  take(options.max_file_bytes, given.max_file_bytes);
  take(options.staging_bytes, given.staging_bytes);
  return options;
}

inline KeepOptions converted(shardlib_run_options const& given) {
  KeepOptions options{.last = given.last, .best_by = given.best_by == nullptr ? "" : given.best_by};
  take(options.higher_is_better, given.higher_is_better);
  return options;
}

/// Collective. Checks a call's path, and returns its options in their C++ form.
template <class Options>
auto checked(Group<Place> const& group, char const* path, Options const* options) {
  return together(group, "the arguments for a checkpoint", [&] {
    required(path, "path");
    return converted(or_zeros(options));
  });
}

template <>
struct Object<shardlib_run> {
  static constexpr std::string_view name = "shardlib_run";

  Object(Group<Place> const& on, char const* path, KeepOptions const& keep)
      : group{on}, folder{on, path, keep} {}

  Group<Place> group;
  RunFolder folder;
  std::string last_path;
};

using RunObject = Object<shardlib_run>;

inline int save_to_run(shardlib_run run, Index step, shardlib_state state,
                       shardlib_save_options const* options, void* stream, bool in_background) {
  return with(run, [&](RunObject& own) {
    auto const given = together(own.group, "the arguments for a checkpoint", [&] {
      return std::pair{object_of(state), converted(or_zeros(options))};
    });
    // A run folder works on its group's stream, which knows nothing of the caller's.
    own.group.synchronize(CallStream{own.group, stream}.get());
    own.folder.add(step, given.first->entries, given.second, {.in_background = in_background});
  });
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_save_with(shardlib_state state, char const* folder,
                       shardlib_save_options const* options, void* stream) {
  return with(state, [&](StateObject& own) {
    SaveOptions const given = checked(own.group, folder, options);
    shardlib::save({own.group, CallStream{own.group, stream}.get()}, folder, own.entries, given);
  });
}

int shardlib_save(shardlib_state state, char const* folder, void* stream) {
  return shardlib_save_with(state, folder, nullptr, stream);
}

int shardlib_load_with(shardlib_state state, char const* path, shardlib_load_options const* options,
                       void* stream, shardlib_load_report* report) {
  return with(state, [&](StateObject& own) {
    LoadOptions const given = checked(own.group, path, options);
    own.unmatched = shardlib::load({own.group, CallStream{own.group, stream}.get()},
                                   std::filesystem::path{path}, own.entries, given);
    auto& names = own.unmatched_names;
    names.clear();
    for (auto const* const list : {&own.unmatched.missing, &own.unmatched.unexpected}) {
      for (std::string const& name : *list) names.push_back(name.c_str());
    }
    std::size_t const missing = own.unmatched.missing.size();
    if (report != nullptr)
      *report = {names.data(), missing, names.data() + missing, names.size() - missing, {}};
  });
}

int shardlib_load(shardlib_state state, char const* path, void* stream) {
  return shardlib_load_with(state, path, nullptr, stream, nullptr);
}

int shardlib_export_weights_with(shardlib_state state, char const* folder,
                                 shardlib_export_options const* options, void* stream) {
  return with(state, [&](StateObject& own) {
    ExportOptions const given = checked(own.group, folder, options);
    shardlib::export_weights({own.group, CallStream{own.group, stream}.get()}, folder, own.entries,
                             given);
  });
}

int shardlib_export_weights(shardlib_state state, char const* folder, void* stream) {
  return shardlib_export_weights_with(state, folder, nullptr, stream);
}

int shardlib_run_create(shardlib_group group, char const* folder,
                        shardlib_run_options const* options, shardlib_run* run) {
  return with(group, [&](Group<Place> const& on) {
    KeepOptions const keep = checked(on, folder, options);
    on.host().together("the set-up of a run folder", [&] { required(run, "run"); });
    create(*run, on, folder, keep);
  });
}

int shardlib_run_newest(shardlib_run run, int64_t* step) {
  return with(run,
              [&](RunObject& own) { *required(step, "step") = own.folder.newest().value_or(-1); });
}

int shardlib_run_best(shardlib_run run, int64_t* step) {
  return with(run,
              [&](RunObject& own) { *required(step, "step") = own.folder.best().value_or(-1); });
}

int shardlib_run_path_of(shardlib_run run, int64_t step, char const** path) {
  return with(run, [&](RunObject& own) {
    own.last_path = own.folder.path_of(step);
    *required(path, "path") = own.last_path.c_str();
  });
}

int shardlib_run_save(shardlib_run run, int64_t step, shardlib_state state,
                      shardlib_save_options const* options, void* stream) {
  return save_to_run(run, step, state, options, stream, false);
}

int shardlib_run_save_in_background(shardlib_run run, int64_t step, shardlib_state state,
                                    shardlib_save_options const* options, void* stream) {
  return save_to_run(run, step, state, options, stream, true);
}

int shardlib_run_wait(shardlib_run run) {
  return with(run, [](RunObject& own) { own.folder.wait(); });
}

int shardlib_run_destroy(shardlib_run run) { return destroy(run); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
