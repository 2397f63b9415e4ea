#pragma once

#include <shardlib/core/config.hpp>
#include <shardlib/core/error.hpp>

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib::detail {

inline std::string lower_case(std::string_view text) {
  std::string lower{text};
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

/// One value of a configuration, as YAML, JSON, TOML, INI or Python would spell it.
class Setting {
 public:
  Setting(std::string_view key, std::string_view text) : key_{key}, text_{trimmed(text)} {}

  /// In lower case, with underscores for hyphens and without what surrounds it.
  static std::string plain(std::string_view text) {
    std::string word = lower_case(trimmed(text));
    std::ranges::replace(word, '-', '_');
    return word;
  }

  [[nodiscard]] std::string_view text() const { return text_; }

  [[nodiscard]] bool is_null() const {
    std::string const word = plain(text_);
    return word.empty() || word == "none" || word == "null" || word == "~";
  }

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

  [[nodiscard]] bool flag() const {
    return choice<bool>({{"true yes on 1", true}, {"false no off 0", false}});
  }

  /// Such as 1000, 1_000 or 1e3.
  [[nodiscard]] Index count(Index low, Index high) const {
    std::string digits{text_};
    std::erase(digits, '_');
    double value = -1;
    auto const [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (is_number() && digits.find_first_of("nN") == std::string::npos && error == std::errc{} &&
        end == digits.data() + digits.size() && value >= static_cast<double>(low) &&
        value <= static_cast<double>(high) &&
        static_cast<double>(static_cast<Index>(value)) == value) {
      return static_cast<Index>(value);
    }
    throw UsageError(key_, " cannot be ", shown(), ". Use a whole number from ", low, " to ", high,
                     '.');
  }

  /// Names with commas or spaces between them, and perhaps brackets and quotes.
  [[nodiscard]] std::vector<std::string> list() const {
    constexpr std::string_view separators = " \t\r\n,[](){}\"'";
    std::vector<std::string> items;
    for (auto at = text_.find_first_not_of(separators); at != std::string_view::npos;) {
      auto const end = text_.find_first_of(separators, at);
      items.emplace_back(text_.substr(at, end - at));
      at = text_.find_first_not_of(separators, end);
    }
    return items;
  }

 private:
  static std::string_view trimmed(std::string_view text) {
    constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
    constexpr std::string_view around = " \t\r\n\"'";
    if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
    text.remove_prefix(std::min(text.find_first_not_of(around), text.size()));
    return text.substr(0, text.find_last_not_of(around) + 1);
  }

  [[nodiscard]] std::string shown() const { return quote(text_.substr(0, 80)); }

  std::string_view key_;
  std::string_view text_;
};

}  // namespace shardlib::detail
