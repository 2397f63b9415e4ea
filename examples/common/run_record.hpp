#pragma once

#include <shardlib/train/training.hpp>

#include <functional>
#include <iostream>
#include <sstream>

namespace examples {

/// What a trainer's checkpoints keep of its data and its flags, so that a resume can say what
/// differs.
class RunRecord {
 public:
  /// `settings` has a line for each flag, with its value after a space.
  RunRecord(std::string data, std::string settings)
      : data_{std::move(data)}, settings_{std::move(settings)} {}

  [[nodiscard]] sl::State state() {
    saved_data_ = data_;
    saved_settings_ = settings_;
    return {sl::value(data_name, saved_data_), sl::value(settings_name, saved_settings_)};
  }

  /// Collective. Loads a checkpoint, and has rank 0 name each setting that has changed. Before
  /// anything is printed, `check` may refuse what was loaded.
  /// @throws sl::UsageError for other data, unless `allows_new_data`.
  void resume(sl::Training& training, std::string const& path, sl::ViewKind view,
              bool allows_new_data, std::function<void()> const& check = nullptr) {
    training.load(path, view);
    std::string const data = std::exchange(saved_data_, data_);
    std::istringstream earlier{std::exchange(saved_settings_, settings_)};
    if (data != data_ && !allows_new_data) refuse_new_data(path, data, data_);
    if (check) check();
    if (training.group().rank() != 0) return;
    std::cout << "resumed from " << sl::printable(path) << '\n';
    if (data != data_)
      std::cout << "note: the data was " << sl::printable(data) << ", and is " << data_ << ".\n";
    for (std::string line; std::getline(earlier, line);) {
      std::size_t const name = line.find(' ') + 1;
      std::string const value = value_in(settings_, line.substr(0, name - 1));
      if (value.empty() || value == line.substr(name)) continue;
      std::cout << "note: " << sl::printable(line.substr(0, name) + "was " + line.substr(name))
                << ", and is " << value << " now.\n";
    }
  }

  /// The value that a flag had in the run that saved a checkpoint. It is empty if that is unknown.
  static std::string saved_setting(sl::TensorFiles const& checkpoint, std::string const& flag) {
    auto const settings = checkpoint.values().find(settings_name);
    return settings == checkpoint.values().end() ? "" : value_in(settings->second, flag);
  }

  [[noreturn]] static void refuse_new_data(std::string const& path, std::string const& was,
                                           std::string const& is) {
    throw sl::UsageError('\'' + path, "' was trained on ", was, ", but this is ", is,
                         ". Resume with the run's own data and flags, or add --allow-new-data to "
                         "go on with other data, or in another order.");
  }

 private:
  static constexpr char const* data_name = "run.optional.data";
  static constexpr char const* settings_name = "run.optional.settings";

  static std::string value_in(std::string const& settings, std::string const& flag) {
    std::size_t const line = ('\n' + settings).find('\n' + flag + ' ');
    if (line == std::string::npos) return "";
    std::size_t const start = line + flag.size() + 1;
    return settings.substr(start, settings.find('\n', start) - start);
  }

  std::string data_;
  std::string settings_;
  /// What the checkpoint recorded. A load writes these.
  std::string saved_data_;
  std::string saved_settings_;
};

}  // namespace examples
