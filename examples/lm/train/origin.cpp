#include <shardlib/core/error.hpp>

#include <algorithm>
#include <charconv>
#include <string>

#include "common/run_record.hpp"
#include "lm/train/origin.hpp"

namespace lm {
namespace {

bool is_about_files(sl::Error const& error) {
  return error.kind() == sl::ErrorKind::file || error.kind() == sl::ErrorKind::shape;
}

/// Drops the last sentence if it names an option of the library's.
std::string_view without_options(std::string_view message) {
  std::size_t const last = message.rfind(". ");
  if (last == std::string_view::npos) return message;
  std::string_view const remedy = message.substr(last + 2);
  bool const names_one = remedy.find('`') != std::string_view::npos || remedy.starts_with("Untie");
  return names_one ? message.substr(0, last + 1) : message;
}

/// Collective. Those of the newest checkpoint, if there is one and it had any.
int saved_grains(std::filesystem::path const& checkpoints, sl::AnyGroup const& world) {
  sl::RunFolder folder{world, checkpoints};
  std::optional<Index> const newest = folder.newest();
  if (!newest) return 0;
  std::string text;
  resuming([&] {
    text = examples::RunRecord::saved_setting(sl::open_tensor_files(world, folder.path_of(*newest)),
                                              "--grains");
  });
  int grains = 0;
  std::from_chars(text.data(), text.data() + text.size(), grains);
  return grains;
}

}  // namespace

sl::SideFiles files_after_resume(Job const& job, std::filesystem::path const& checkpoint) {
  sl::SideFiles const& given = job.model_files.files;
  sl::SideFiles files = sl::read_model_files(checkpoint).files;
  bool const has_config = files.erase(config_file) > 0;
  auto const other = std::ranges::find_if(files, [&](auto const& file) {
    return !given.contains(file.first) || given.at(file.first) != file.second;
  });
  if (other == files.end()) {
    files = given;
  } else if (!job.model_files.nested_files.empty()) {
    throw sl::UsageError('\'' + checkpoint.native(), "' has another ", other->first,
                         " than --init. Resume with the run's own --init.");
  }
  files[config_file] = has_config
                           ? job.model.config_json(job.options.facts(), checkpoint / config_file)
                           : given.at(config_file);
  return files;
}

void require_same_arithmetic(Architecture const& model, std::filesystem::path const& checkpoint) {
  if (!exists(checkpoint / config_file)) return;
  Arithmetic const was = model.arithmetic_in(checkpoint / config_file);
  Arithmetic const is = model.arithmetic();
  auto const value_in = [](Arithmetic const& settings, std::string const& key) {
    return settings.contains(key) ? settings.at(key) : "unset";
  };
  for (Arithmetic const* const either : {&was, &is}) {
    for (auto const& [key, value] : *either) {
      if (value_in(was, key) == value_in(is, key)) continue;
      throw sl::UsageError(key, " is ", value_in(was, key), " in '", checkpoint.native(), "', but ",
                           value_in(is, key), " in this model. Resume with the run's own --init",
                           ", or its flags for a fresh model.");
    }
  }
}

void settle_grains(Options& options, Architecture const& model, sl::AnyGroup const& world) {
  int& grains = options.learner.grains;
  if (options.resumes && !options.grains) {
    grains = saved_grains(options.checkpoint_folder, world);
    try {
      require_layout(options, model);
    } catch (sl::UsageError const& error) {
      throw sl::UsageError("the run was saved with --grains ", grains, ", and keeps them unless ",
                           "told otherwise. But ", error.message());
    }
  }
  options.settings += "--grains " + std::to_string(grains) + '\n';
}

void loading_init(std::function<void()> const& load) {
  try {
    load();
  } catch (sl::Error const& error) {
    std::string_view const cause = without_options(error.message());
    if (!is_about_files(error) || cause == error.message()) throw;
    bool const names_head = cause.find("'lm_head.weight'") != std::string_view::npos;
    throw sl::FileError(cause, " Give --init a folder whose config.json describes its weights",
                        names_head ? ", also in tie_word_embeddings." : ".");
  }
}

void resuming(std::function<void()> const& load) {
  try {
    load();
  } catch (sl::Error const& error) {
    if (!is_about_files(error)) throw;
    throw sl::FileError("cannot resume: ", without_options(error.message()),
                        " Here, use the run's own flags for the model, --optimizer, --ema and "
                        "--view, or move that checkpoint out of the folder.");
  }
}

}  // namespace lm
