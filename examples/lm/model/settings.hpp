#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "lm/model/sizes.hpp"

namespace lm {

using Setting =
    std::variant<std::nullptr_t, bool, int, double, std::string, std::vector<std::string>>;
using SettingList = std::vector<std::pair<std::string, Setting>>;

/// Each value as JSON, by its key.
std::map<std::string, std::string> describe(SettingList const& settings);

/// The largest sizes that a config may give. The defaults are what the engines take.
struct SizeLimits {
  int vocabulary = Sizes::max_vocabulary;
  int positions = Sizes::max_positions;
  int layers = Sizes::max_layers;
  int width = Sizes::max_width;
  int inner_width = 4 * Sizes::max_width;
};

/// For a model that is only declared. With these, none passes the library's limit of elements.
inline constexpr SizeLimits planning_limits{1 << 28, 1 << 28, 10'000, 1 << 20, 1 << 22};

/// A config.json, or an object within one. A setting that is absent or null has the `fallback`, and
/// one of the wrong kind is an `sl::FileError` that names it.
class Settings {
 public:
  /// `family` is what messages call the model.
  Settings(std::filesystem::path const& file, std::string family);
  explicit Settings(SettingList const& settings);

  /// Whether the setting is there, and is not null.
  [[nodiscard]] bool has(char const* key) const;
  /// Whether it is there, and is null.
  [[nodiscard]] bool is_null(char const* key) const;

  [[nodiscard]] int integer(char const* key, int fallback, int low, int high) const;
  [[nodiscard]] int size(char const* key, int fallback, int limit) const {
    return integer(key, fallback, 1, limit);
  }
  [[nodiscard]] double positive(char const* key, double fallback) const;
  [[nodiscard]] double fraction(char const* key, double fallback) const;
  [[nodiscard]] bool flag(char const* key, bool fallback) const;
  /// These two are empty by default.
  [[nodiscard]] std::vector<std::string> names(char const* key) const;
  [[nodiscard]] Settings within(char const* key) const;
  [[nodiscard]] bool empty() const;

  /// The setting's place among `supported`, of which the first is the default.
  std::size_t require_one_of(char const* key, std::vector<Setting> const& supported) const;
  /// Says what the setting is, and then the words "in which it is", and `expected`.
  [[noreturn]] void refuse(char const* key, std::string const& expected) const;

  /// Gives `key` the value of `other`, if that is there.
  void prefer(char const* other, char const* key);
  /// The text of a file that has these settings too.
  [[nodiscard]] std::string with(SettingList const& changes) const;

 private:
  struct Tree;

  std::string file_;
  std::string family_;
  /// The keys of the objects that this one is within, each with a dot.
  std::string path_;
  std::shared_ptr<Tree const> tree_;
};

}  // namespace lm
