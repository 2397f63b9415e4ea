#pragma once

#include <shardlib/train/setting.hpp>

#include <algorithm>
#include <charconv>

namespace shardlib::detail {

inline std::string lower_case(std::string_view text) {
  std::string lower{text};
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

inline std::string_view unquoted(std::string_view text) {
  constexpr std::string_view around = " \t\r\n\"'";
  text.remove_prefix(std::min(text.find_first_not_of(around), text.size()));
  return text.substr(0, text.find_last_not_of(around) + 1);
}

SHARDLIB_BODY std::string plain_name(std::string_view name) {
  return lower_case(name.substr(name.rfind('.') + 1));
}

SHARDLIB_BODY Setting::Setting(std::string_view key, std::string_view text)
    : key_{key}, text_{unquoted(text)} {}

SHARDLIB_BODY std::size_t Setting::choice(std::vector<std::string_view> const& names) const {
  auto const found = std::find(names.begin(), names.end(), plain_name(text_));
  if (found == names.end()) refuse("one of " + join(names));
  return static_cast<std::size_t>(found - names.begin());
}

SHARDLIB_BODY DType Setting::dtype() const {
  // Both triples are in the order of `DType`.
  return static_cast<DType>(choice({"float32", "bfloat16", "float16", "fp32", "bf16", "fp16"}) % 3);
}

SHARDLIB_BODY Index Setting::count(Index low, Index high) const {
  Index value = 0;
  char const* const end = text_.data() + text_.size();
  auto const [stop, error] = std::from_chars(text_.data(), end, value);
  if (error == std::errc{} && stop == end && low <= value && value <= high) return value;
  refuse(concat("a whole number from ", low, " to ", high, ", in digits"));
}

SHARDLIB_BODY std::vector<std::string> Setting::list() const {
  std::vector<std::string> names;
  for (std::size_t begin = 0, end = 0; begin < text_.size(); begin = end + 1) {
    end = std::min(text_.find(',', begin), text_.size());
    names.emplace_back(unquoted(std::string_view{text_}.substr(begin, end - begin)));
  }
  return names;
}

SHARDLIB_BODY void Setting::refuse(std::string const& valid) const {
  throw UsageError(key_, " cannot be ", quote(text_.substr(0, 80)), ". Use ", valid, '.');
}

SHARDLIB_BODY Settings::Settings(std::map<std::string, std::string> const& entries) {
  for (auto const& [key, text] : entries) {
    if (left_.emplace(lower_case(unquoted(key)), text).second) continue;
    throw UsageError("the option ", quote(key), " is given twice. Keep one.");
  }
}

SHARDLIB_BODY std::optional<Setting> Settings::take(std::string_view key) {
  if (std::find(asked_.begin(), asked_.end(), key) == asked_.end()) asked_.push_back(key);
  auto const found = left_.find(std::string{key});
  if (found == left_.end()) return std::nullopt;
  Setting setting{key, found->second};
  left_.erase(found);
  return setting;
}

SHARDLIB_BODY void Settings::require_all_taken() const {
  if (left_.empty()) return;
  throw UsageError("there is no sharding option ", quote(left_.begin()->first), ". Use one of ",
                   join(asked_), '.');
}

}  // namespace shardlib::detail
