#pragma once

#include <shardlib/core/error.hpp>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/fixtures.hpp"

// What the targets share. A finding is a crash: a sanitizer's report, a broken promise, or an
// exception of a type that the parser does not declare.

namespace fuzz {

namespace fs = std::filesystem;
using sl::detail::concat;
using test::put;

using Seeds = std::vector<std::string>;

struct Target {
  std::string_view name;
  void (*run)(std::string_view input);
  /// Sound inputs to start from.
  Seeds (*seeds)();
};

inline void require(bool holds, std::string_view promise,
                    std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: broken promise: %s\n", where.file_name(), where.line(),
               sl::printable(promise).c_str());
  std::abort();
}

/// False if `parse` throws a `Refusal`, which must be plain text that names `subject`.
template <class Refusal, class Parse>
bool accepts(std::string_view subject, Parse const& parse) {
  try {
    parse();
    return true;
  } catch (Refusal const& error) {
    std::string_view const message = error.message();
    require(sl::printable(message) == message, concat("plain text: ", message));
    require(message.find(subject) != std::string_view::npos, concat("names its file: ", message));
    return false;
  }
}

/// A folder that lasts as long as the process.
class Scratch {
 public:
  explicit Scratch(std::string_view name)
      : path_{fs::temp_directory_path() / concat("shardlib-fuzz-", name, "-XXXXXX")} {
    require(::mkdtemp(path_.data()) != nullptr, "a temporary folder can be made");
  }
  Scratch(Scratch const&) = delete;
  Scratch& operator=(Scratch const&) = delete;
  ~Scratch() { fs::remove_all(path_); }

  [[nodiscard]] std::string const& path() const { return path_; }
  fs::path operator/(std::string_view name) const { return fs::path{path_} / name; }

 private:
  std::string path_;
};

/// Cuts one input into at most `most` parts.
inline std::vector<std::string_view> split(std::string_view input, char mark, std::size_t most) {
  std::vector<std::string_view> parts;
  while (parts.size() + 1 < most && input.find(mark) != std::string_view::npos) {
    parts.push_back(input.substr(0, input.find(mark)));
    input.remove_prefix(parts.back().size() + 1);
  }
  parts.push_back(input);
  return parts;
}

}  // namespace fuzz
