#pragma once

#include <shardlib/core/config.hpp>
#include <shardlib/core/error.hpp>

#include <CLI/CLI.hpp>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace examples {

/// A command line whose errors name the flag and its valid values.
class Flags {
 public:
  explicit Flags(std::string const& purpose) : app_{purpose} {
    app_.get_formatter()->column_width(34);
  }

  /// False if it has printed the help.
  bool read(int argc, char const* const* argv) {
    try {
      app_.parse(argc, argv);
      return true;
    } catch (CLI::CallForHelp const&) {
      std::fputs(app_.help().c_str(), stdout);
      return false;
    } catch (CLI::ParseError const& error) {
      throw sl::UsageError(error.what(), ". See --help.");
    }
  }

  /// The heading of the flags that are declared next.
  void begin_group(std::string const& heading) { group_ = heading; }

  void require_beside(char const* name, char const* needed) const {
    if (given(name) && !given(needed))
      throw sl::UsageError(name, " does nothing alone. Add ", needed, '.');
  }

  [[nodiscard]] bool given(char const* name) const { return app_.count(name) > 0; }

  void flag(char const* name, std::string const& help) {
    app_.add_flag(name, help)->group(group_);
    values_[name] = [this, name] { return given(name) ? "on" : "off"; };
  }

  /// A line for each of these flags, with the value that it has ended up with.
  [[nodiscard]] std::string settings(std::initializer_list<char const*> names) const {
    std::string text;
    for (char const* const name : names) text += name + (' ' + values_.at(name)()) + '\n';
    return text;
  }

  CLI::Option* path(char const* name, std::filesystem::path& target, char const* type,
                    std::string const& help) {
    return option(name, type, help, [name, &target](std::string const& text) {
      if (text.empty()) throw sl::UsageError(name, " is empty. Give it a path.");
      target = text;
    });
  }

  void choice(char const* name, std::string& target, std::vector<std::string> const& choices,
              std::string const& help) {
    values_[name] = [&target] { return target; };
    std::string listed;
    for (std::string const& one : choices) listed += (listed.empty() ? "" : ", ") + one;
    option(name, "NAME", help + ": " + listed, [=, &target](std::string const& text) {
      if (std::ranges::count(choices, text) == 0) {
        throw sl::UsageError(name, " cannot be '", text, "'. Use one of ", listed, '.');
      }
      target = text;
    })->default_str(target);
  }

  /// CLI11's own conversion lets NaN through a range, wraps negatives and reads 010 as octal.
  template <class T>
  CLI::Option* number(char const* name, T& target, T low, T high, std::string const& help) {
    values_[name] = [&target] { return sl::detail::concat(target); };
    auto const take = [=, &target](std::string const& text) {
      char const* const end = text.data() + text.size();
      auto const [stop, error] = std::from_chars(text.data(), end, target);
      if (error == std::errc{} && stop == end && target >= low && target <= high) return;
      std::string const kind = std::is_integral_v<T> ? "whole number" : "number";
      throw sl::UsageError(name, " cannot be '", text, "'. Use a ",
                           kind + " from " + shown(low) + " to " + shown(high) + '.');
    };
    return option(name, std::is_integral_v<T> ? "N" : "X", help, take)->default_str(shown(target));
  }

 private:
  /// A flag that is given twice takes its last value, so scripts can have defaults.
  CLI::Option* option(char const* name, char const* type, std::string const& help,
                      std::function<void(std::string const&)> const& take) {
    return app_.add_option_function<std::string>(name, take, help)
        ->type_name(type)
        ->group(group_)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }

  template <class T>
  static std::string shown(T value) {
    return (std::ostringstream{} << value).str();
  }

  CLI::App app_;
  std::string group_;
  std::map<std::string, std::function<std::string()>> values_;
};

}  // namespace examples
