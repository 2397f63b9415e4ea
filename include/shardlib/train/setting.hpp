#pragma once

#include <shardlib/core/config.hpp>
#include <shardlib/core/error.hpp>

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib::detail {

std::string lower_case(std::string_view text);

/// One value of a configuration, as YAML, JSON, TOML, INI or Python would spell it.
class Setting {
 public:
  Setting(std::string_view key, std::string_view text) : key_{key}, text_{trimmed(text)} {}

  /// In lower case, with underscores for hyphens and without what surrounds it.
  static std::string plain(std::string_view text);

  [[nodiscard]] std::string_view text() const { return text_; }

  [[nodiscard]] bool is_null() const;

  [[nodiscard]] bool is_number() const { return text_.find_first_of("-0123456789") == 0; }

  /// Each choice has its names with spaces between them. Errors list the first. A Python qualifier,
  /// as in "torch.bfloat16", is passed over.
  template <class T>
  [[nodiscard]] T choice(std::initializer_list<std::pair<std::string_view, T>> choices) const {
    std::string word = is_null() ? "none" : plain(text_);
    if (!is_number()) word.erase(0, word.rfind('.') + 1);
    std::vector<std::string_view> valid;
    for (auto const& [names, value] : choices) {
      bool const is_one_word = word.find(' ') == std::string::npos;
      if (is_one_word && concat(' ', names, ' ').find(' ' + word + ' ') != std::string::npos)
        return value;
      valid.push_back(names.substr(0, names.find(' ')));
    }
    throw UsageError(key_, " cannot be ", shown(), ". Use one of ", join(valid), '.');
  }

  [[nodiscard]] bool flag() const;

  /// Such as 1000, 1_000 or 1e3.
  [[nodiscard]] Index count(Index low, Index high) const;

  /// Names with commas or spaces between them, and perhaps brackets and quotes.
  [[nodiscard]] std::vector<std::string> list() const;

 private:
  static std::string_view trimmed(std::string_view text);

  [[nodiscard]] std::string shown() const { return quote(text_.substr(0, 80)); }

  std::string_view key_;
  std::string_view text_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/setting.ipp>
#endif
