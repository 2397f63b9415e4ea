#pragma once

#include <shardlib/core/config.hpp>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardlib::detail {

/// The text that each capture has matched, by the capture's name.
using Captures = std::map<std::string, std::string>;

/// A name in which `{capture}` and `*` stand for any text, dots included.
class NamePattern {
 public:
  /// @throws UsageError for a stray brace, or for two captures with nothing between them.
  explicit NamePattern(std::string text);

  [[nodiscard]] std::string const& text() const { return text_; }

  /// Matches a whole name. Each capture in turn takes as little as it can, and the one that is
  /// called `number` takes only a decimal number, written with no leading zero.
  [[nodiscard]] std::optional<Captures> match(std::string_view name,
                                              std::string_view number = {}) const;

  /// @throws UsageError if the pattern has a `*`, or a capture that is not among these.
  [[nodiscard]] std::string filled(Captures const& captures) const;

  /// The capture that numbers the parts of a stack.
  /// @throws UsageError unless the pattern has just one that `whole` lacks.
  [[nodiscard]] std::string number_beside(NamePattern const& whole) const;

 private:
  struct Search;

  std::string text_;
  /// Capture i lies between literals i and i + 1. A `*` has an empty name.
  std::vector<std::string> literals_{""};
  std::vector<std::string> captures_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/mapping/name_pattern.ipp>
#endif
