#pragma once

#include <shardlib/train/setting.hpp>

#include <algorithm>
#include <charconv>

namespace shardlib::detail {

SHARDLIB_BODY std::string lower_case(std::string_view text) {
  std::string lower{text};
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

SHARDLIB_BODY std::string Setting::plain(std::string_view text) {
  std::string word = lower_case(trimmed(text));
  std::ranges::replace(word, '-', '_');
  return word;
}

SHARDLIB_BODY bool Setting::is_null() const {
  std::string const word = plain(text_);
  return word.empty() || word == "none" || word == "null" || word == "~";
}

SHARDLIB_BODY Index Setting::count(Index low, Index high) const {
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

SHARDLIB_BODY std::vector<std::string> Setting::list() const {
  constexpr std::string_view separators = " \t\r\n,[](){}\"'";
  std::vector<std::string> items;
  for (auto at = text_.find_first_not_of(separators); at != std::string_view::npos;) {
    auto const end = text_.find_first_of(separators, at);
    items.emplace_back(text_.substr(at, end - at));
    at = text_.find_first_not_of(separators, end);
  }
  return items;
}

SHARDLIB_BODY std::string_view Setting::trimmed(std::string_view text) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  constexpr std::string_view around = " \t\r\n\"'";
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  text.remove_prefix(std::min(text.find_first_not_of(around), text.size()));
  return text.substr(0, text.find_last_not_of(around) + 1);
}

SHARDLIB_BODY bool Setting::flag() const {
  return choice<bool>({{"true yes on 1", true}, {"false no off 0", false}});
}

}  // namespace shardlib::detail
