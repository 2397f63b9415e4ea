#pragma once

#include <shardlib/core/config.hpp>
#include <shardlib/core/error.hpp>

#include <CLI/CLI.hpp>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "file_size.hpp"

namespace examples {

/// A command line whose errors name the flag and its valid values.
class Flags {
 public:
  explicit Flags(std::string const& purpose) : app_{purpose} {
    app_.get_formatter()->column_width(34);
  }

  /// Parses the command line. It returns false if it has printed the help.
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

  /// Sets the heading of the flags that are declared next.
  void begin_group(std::string const& heading) { group_ = heading; }

  void require_beside(char const* name, char const* needed) const {
    if (given(name) && !given(needed))
      throw sl::UsageError(name, " does nothing alone. Add ", needed, '.');
  }

  [[nodiscard]] bool given(char const* name) const { return app_.count(name) > 0; }

  /// The flags that were given under a heading, with their values, each word after a space.
  [[nodiscard]] std::string given_in(std::string const& heading) const {
    std::string words;
    for (CLI::Option const* const option : app_.get_options()) {
      if (option->get_group() != heading || option->count() == 0) continue;
      words += ' ' + option->get_name();
      if (option->get_expected_min() > 0) words += ' ' + option->results().back();
    }
    return words;
  }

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

  CLI::Option* choice(char const* name, std::string& target,
                      std::vector<std::string> const& choices, std::string const& help) {
    values_[name] = [&target] { return target; };
    return option(name, "NAME", help + ": " + sl::detail::join(choices),
                  [=, &target](std::string const& text) {
                    target = choices[place_among(choices, name, text)];
                  })
        ->default_str(target);
  }

  /// A list with commas, whose items go to `take` together.
  CLI::Option* list(char const* name, std::string const& help,
                    std::function<void(std::vector<std::string> const&)> const& take) {
    return option(name, "LIST", help, [take](std::string const& text) {
      std::vector<std::string> items;
      std::istringstream stream{text + ','};
      for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
      take(items);
    });
  }

  /// A list of the values of an enum, whose `names` are given in order.
  template <class Enum>
  CLI::Option* choices(char const* name, std::vector<Enum>& target,
                       std::vector<std::string> const& names, std::string const& help) {
    return list(name, help + ": " + sl::detail::join(names), [=, &target](auto const& items) {
      target.clear();
      for (std::string const& item : items)
        target.push_back(static_cast<Enum>(place_among(names, name, item)));
    });
  }

  /// A list of sizes in bytes.
  CLI::Option* sizes(char const* name, std::vector<std::size_t>& target, std::size_t high,
                     std::string const& help) {
    static constexpr std::array<std::string_view, 4> units{"", "K", "M", "G"};
    return list(name, help + ", in bytes or with K, M or G", [=, &target](auto const& items) {
      target.clear();
      for (std::string const& item : items) {
        std::size_t count = 0;
        char const* const end = item.data() + item.size();
        std::string_view const unit{std::from_chars(item.data(), end, count).ptr, end};
        auto const power = std::ranges::find(units, unit) - units.begin();
        if (power == std::ssize(units) || count == 0 || count > high >> 10 * power) {
          throw sl::UsageError(name, " cannot be '", sl::printable(item), "'. Use 1 to ", high,
                               ", with K, M or G for powers of 1024.");
        }
        target.push_back(count << 10 * power);
      }
    });
  }

  void max_file_size(std::uint64_t& target) {
    option("--max-file-size", "SIZE", max_file_size_help,
           [&target](std::string const& text) { target = parse_max_file_size(text); });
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

  static std::size_t place_among(std::vector<std::string> const& names, char const* flag,
                                 std::string const& text) {
    auto const found = std::ranges::find(names, text);
    if (found != names.end()) return found - names.begin();
    throw sl::UsageError(flag, " cannot be '", sl::printable(text), "'. Use one of ",
                         sl::detail::join(names), '.');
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
