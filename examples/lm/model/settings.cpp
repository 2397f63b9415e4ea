#include <shardlib/core/error.hpp>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <fstream>

#include "lm/model/settings.hpp"

namespace lm {
namespace {

using Json = nlohmann::json;

constexpr int max_mib = 1;
/// Copying and printing a value recurse.
constexpr int max_depth = 32;

std::string excerpt(std::string_view text) { return sl::printable(text.substr(0, 300)); }

[[noreturn]] void refuse_past_limit(std::string const& file, int limit, char const* unit) {
  throw sl::FileError("'", file, "' is past the limit of ", limit, unit,
                      ". Check that it is the right file.");
}

// NOLINTNEXTLINE(misc-no-recursion)
void require_shallow(std::string const& file, Json const& value, int depth) {
  if (!value.is_structured()) return;
  if (depth == max_depth) refuse_past_limit(file, max_depth, " levels of nesting");
  for (Json const& member : value) require_shallow(file, member, depth + 1);
}

Json json_of(Setting const& setting) {
  return std::visit([](auto const& value) { return Json(value); }, setting);
}

Json json_of(SettingList const& settings) {
  Json json = Json::object();
  for (auto const& [key, value] : settings) json[key] = json_of(value);
  return json;
}

}  // namespace

struct Settings::Tree {
  Json json;

  static std::shared_ptr<Tree const> of(Json json) {
    return std::make_shared<Tree const>(Tree{std::move(json)});
  }

  [[nodiscard]] Json get(char const* key, Json const& fallback) const {
    auto const found = json.find(key);
    return found == json.end() || found->is_null() ? fallback : *found;
  }
};

std::map<std::string, std::string> describe(SettingList const& settings) {
  std::map<std::string, std::string> described;
  for (auto const& [key, value] : settings) described[key] = json_of(value).dump();
  return described;
}

Settings::Settings(std::filesystem::path const& file, std::string family)
    : file_{sl::printable(file.native())}, family_{std::move(family)} {
  std::ifstream stream{file};
  if (std::error_code ignored; !stream || !is_regular_file(file, ignored)) {
    throw sl::FileError("cannot read '", file_,
                        "'. Give --init a transformers folder, with config.json and weights.");
  }
  if (file_size(file) > max_mib << 20) refuse_past_limit(file_, max_mib, " MiB");
  try {
    tree_ = Tree::of(Json::parse(stream));
  } catch (Json::exception const& error) {
    throw sl::FileError("'", file_, "' is not a JSON object: ", excerpt(error.what()),
                        ". Mend it.");
  }
  require_shallow(file_, tree_->json, 0);
  if (tree_->json.is_object()) return;
  throw sl::FileError("'", file_, "' is not a JSON object. Download or export it again.");
}

Settings::Settings(SettingList const& settings) : tree_{Tree::of(json_of(settings))} {}

bool Settings::has(char const* key) const { return !tree_->get(key, nullptr).is_null(); }

bool Settings::is_null(char const* key) const { return tree_->json.contains(key) && !has(key); }

bool Settings::empty() const { return tree_->json.empty(); }

int Settings::integer(char const* key, int fallback, int low, int high) const {
  Json const value = tree_->get(key, fallback);
  if (value.is_number_integer() && value.get<double>() >= low && value.get<double>() <= high)
    return value.get<int>();
  refuse(key, "a whole number from " + std::to_string(low) + " to " + std::to_string(high));
}

double Settings::positive(char const* key, double fallback) const {
  Json const value = tree_->get(key, fallback);
  if (value.is_number() && value > 0) return value.get<double>();
  refuse(key, "a number above 0");
}

double Settings::fraction(char const* key, double fallback) const {
  Json const value = tree_->get(key, fallback);
  if (value.is_number() && value >= 0 && value <= 1) return value.get<double>();
  refuse(key, "a number from 0 to 1");
}

bool Settings::flag(char const* key, bool fallback) const {
  Json const value = tree_->get(key, fallback);
  if (value.is_boolean()) return value.get<bool>();
  refuse(key, "true or false");
}

std::vector<std::string> Settings::names(char const* key) const {
  Json const value = tree_->get(key, Json::array());
  if (value.is_array() && std::all_of(value.begin(), value.end(), std::mem_fn(&Json::is_string)))
    return value.get<std::vector<std::string>>();
  refuse(key, "a list of names");
}

Settings Settings::within(char const* key) const {
  Settings inner = *this;
  inner.path_ += std::string{key} + '.';
  inner.tree_ = Tree::of(tree_->get(key, Json::object()));
  if (inner.tree_->json.is_object()) return inner;
  refuse(key, "an object");
}

std::size_t Settings::require_one_of(char const* key, std::vector<Setting> const& supported) const {
  Json values = Json::array();
  for (Setting const& setting : supported) values.push_back(json_of(setting));
  auto const found = std::find(values.begin(), values.end(), tree_->get(key, values.front()));
  if (found != values.end()) return found - values.begin();
  refuse(key, values.size() == 1 ? values.front().dump() : "one of " + values.dump());
}

void Settings::refuse(char const* key, std::string const& expected) const {
  std::string const found = path_ + key + " is " + excerpt(tree_->get(key, nullptr).dump());
  throw sl::FileError("in '", file_, "', ", found, ". Use a ", family_, " in which it is ",
                      expected, '.');
}

void Settings::prefer(char const* other, char const* key) {
  if (!tree_->json.contains(other)) return;
  Json json = tree_->json;
  json[key] = tree_->json[other];
  tree_ = Tree::of(std::move(json));
}

std::string Settings::with(SettingList const& changes) const {
  Json json = tree_->json;
  json.update(json_of(changes));
  return json.dump(2) + '\n';
}

}  // namespace lm
