#pragma once

#include <shardlib/core/dtype.hpp>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardlib::detail {

/// A name in lower case and without Python's qualifiers, so "torch.BFloat16" gives "bfloat16".
std::string plain_name(std::string_view name);

/// One value of a configuration. Each reader throws a `UsageError` that says what is valid.
class Setting {
 public:
  /// Drops the blanks and quotes around `text`.
  Setting(std::string_view key, std::string_view text);

  [[nodiscard]] bool is_number() const { return text_.find_first_of("-0123456789") == 0; }

  /// The position of the value among `names`.
  [[nodiscard]] std::size_t choice(std::vector<std::string_view> const& names) const;

  /// One of the enumerators from zero to `last`, by the name that `to_string` gives it.
  template <class Enum>
  [[nodiscard]] Enum enumerator(Enum last) const {
    std::vector<std::string_view> names;
    for (int value = 0; value <= static_cast<int>(last); ++value)
      names.push_back(to_string(static_cast<Enum>(value)));
    return static_cast<Enum>(choice(names));
  }

  [[nodiscard]] bool flag() const { return choice({"true", "false"}) == 0; }
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] Index count(Index low, Index high) const;
  /// Names with commas between them.
  [[nodiscard]] std::vector<std::string> list() const;

 private:
  [[noreturn]] void refuse(std::string const& valid) const;

  std::string key_;
  std::string text_;
};

/// The entries of a configuration. The valid keys are those that its parser asks for.
class Settings {
 public:
  /// @throws UsageError if two keys differ only in letter case.
  explicit Settings(std::map<std::string, std::string> const& entries);

  /// Removes and returns the entry with this key, if there is one.
  std::optional<Setting> take(std::string_view key);

  /// @throws UsageError that lists the valid keys, if an entry is left.
  void require_all_taken() const;

 private:
  std::map<std::string, std::string> left_;
  std::vector<std::string_view> asked_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/setting.ipp>
#endif
