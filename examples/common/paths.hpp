#pragma once

#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/core/error.hpp>

#include <filesystem>
#include <string>
#include <vector>

namespace examples {

/// Keeps a program from writing over anything that it reads, or one output over another.
class Paths {
 public:
  using Path = std::filesystem::path;

  /// Each of these notes what a flag does with its path. An empty path is passed over.
  void reads_data(char const* flag, Path const& file) { add(flag, file, Use::data_read); }
  void reads(char const* flag, Path const& file) { add(flag, file, Use::read); }
  void writes(char const* flag, Path const& file) { add(flag, file, Use::written); }
  void reads_model(char const* flag, Path const& folder) { add(flag, folder, Use::model_read); }

  void exports_to(char const* flag, Path const& folder) { add(flag, folder, Use::model_written); }
  void saves_to(char const* flag, Path const& folder, bool prunes) {
    add(flag, folder, prunes ? Use::pruned_run : Use::run);
  }

  void require_apart() {
    if (std::error_code ignored; std::filesystem::is_regular_file("/dev/stdout", ignored))
      writes("the standard output", "/dev/stdout");
    for (Entry const& writer : entries_) {
      for (Entry const& other : entries_) {
        if (&writer == &other || !harms(writer, other)) continue;
        throw sl::UsageError(writer.flag, " would overwrite ", noun_of(other.use), " of ",
                             other.flag, ", '", other.path.string(),
                             "'. Give each a path of its own.");
      }
    }
  }

 private:
  /// The uses of files come first, and then those of folders.
  enum class Use : std::uint8_t {
    data_read,
    read,
    written,
    model_read,
    model_written,
    run,
    pruned_run
  };
  struct Entry {
    char const* flag;
    Path path;
    Use use;
  };

  void add(char const* flag, Path const& path, Use use) {
    std::error_code ignored;
    bool const is_device = is_character_file(path, ignored);  // many outputs may go to /dev/null
    if (!path.empty() && !is_device) entries_.push_back({flag, path, use});
  }

  static char const* noun_of(Use use) {
    return use == Use::data_read    ? "the training data"
           : use == Use::model_read ? "the model"
                                    : "the file";
  }

  /// Resolves links, even one to a file that is yet to be made.
  static Path resolved(Path path) {
    std::error_code ignored;
    for (int depth = 0; depth < 40 && is_symlink(path, ignored); ++depth)
      path = path.parent_path() / read_symlink(path, ignored);
    Path const real = weakly_canonical(absolute(path, ignored), ignored);
    return real.has_filename() ? real : real.parent_path();
  }

  static bool is_same(Path const& one, Path const& other) {
    std::error_code ignored;
    return equivalent(one, other, ignored) ||
           (!resolved(one).empty() && resolved(one) == resolved(other));
  }

  static bool is_of_model(Path const& file, Path const& folder) {
    auto const counts = [](std::string const& name) {
      return sl::is_model_file(name) || name.find(".safetensors") != std::string::npos ||
             name == "manifest.json";
    };
    if (counts(resolved(file).filename()) && is_same(resolved(file).parent_path(), folder))
      return true;
    std::error_code ignored;
    if (!is_directory(folder, ignored)) return false;
    std::vector<std::string> names = sl::detail::list_model_files(folder);
    for (auto const& entry : std::filesystem::directory_iterator{folder, ignored}) {
      if (counts(entry.path().filename())) names.push_back(entry.path().filename());
    }
    return std::ranges::any_of(
        names, [&](std::string const& name) { return is_same(file, folder / name); });
  }

  static bool is_in_a_step(Path const& path, Path const& run) {
    std::string const top = resolved(path).lexically_relative(resolved(run)).string() + '/';
    return top.starts_with("step-") && top[top.find_first_not_of("0123456789", 5)] == '/';
  }

  static bool harms(Entry const& writer, Entry const& other) {
    bool const is_input =
        other.use == Use::data_read || other.use == Use::read || other.use == Use::model_read;
    switch (writer.use) {
      case Use::written:
        return is_same(writer.path, other.path) ||
               (other.use == Use::model_read && is_of_model(writer.path, other.path));
      case Use::model_written:  // it may well replace the model that was read
        return other.use <= Use::written && is_of_model(other.path, writer.path);
      case Use::run:
      case Use::pruned_run:
        return is_in_a_step(other.path, writer.path) &&
               (!is_input || writer.use == Use::pruned_run);
      default:
        return false;
    }
  }

  std::vector<Entry> entries_;
};

}  // namespace examples
