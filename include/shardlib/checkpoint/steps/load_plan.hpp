#pragma once

#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/checkpoint/state.hpp>
#include <shardlib/tensor/shard_io.hpp>

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace shardlib {

/// Every rank gives the same options.
struct LoadOptions {
  /// Off, missing and unexpected names are only reported. A wrong shape is always an error.
  bool strict = true;
  /// From the stored name to the state's.
  Rename rename{};
  /// Names to pass over, both in the state and, after `rename`, in what is stored.
  std::function<bool(std::string const&)> drop{};
  /// Read everything twice, so that a damaged value is found before any is written.
  bool verify_first = false;
  /// About the most memory that a rank takes beside its state.
  std::size_t staging_bytes = detail::default_staging_bytes;
};

/// The names that did not match. Both lists are empty after a strict load.
struct LoadReport {
  /// In the state, and left as they were.
  std::vector<std::string> missing;
  /// Stored, and not loaded.
  std::vector<std::string> unexpected;
};

namespace detail {

/// Says what fills each entry of a state, and checks names, shapes and dtypes. It reads no tensor
/// and needs no other rank.
class LoadPlan {
 public:
  struct Match {
    HeldTensor const* held;
    /// More than one where several of a tied tensor's names are stored.
    std::vector<StoredTensor const*> stored{};
  };

  LoadPlan() = default;

  /// `subject` names what is stored, in errors.
  LoadPlan(Listing const& listing, std::span<StoredTensor const> tensors, Values const& values,
           LoadOptions const& options, std::string subject)
      : subject_{std::move(subject)} {
    match_tensors(listing, tensors, options);
    match_values(listing, values, options);
    if (options.strict) require_same_names();
    for (Match const& match : matches_) {
      for (StoredTensor const* const stored : match.stored) require_fit(*match.held, *stored);
    }
  }

  [[nodiscard]] std::span<Match const> matches() const { return matches_; }
  [[nodiscard]] LoadReport const& report() const { return report_; }

  void assign_values() const {
    for (auto const& assign : assignments_) assign();
  }

  /// What ranks must agree on, a line for each tensor.
  [[nodiscard]] std::string description() const {
    std::string text;
    for (Match const& match : matches_) {
      text += concat(quote(match.held->name()), " from ", quote(match.stored.front()->name), '\n');
    }
    return text;
  }

 private:
  static bool is_dropped(std::string const& name, LoadOptions const& options) {
    return options.drop && options.drop(name);
  }

  /// What a stored name leads to. Null if it is passed over, or is unexpected.
  template <class Target>
  Target* find_target(std::map<std::string, Target*> const& targets, std::string const& stored,
                      LoadOptions const& options) {
    auto const name = options.rename ? options.rename(stored) : stored;
    if (!name || is_dropped(*name, options)) return nullptr;
    auto const found = targets.find(*name);
    if (found != targets.end()) return found->second;
    report_.unexpected.push_back(stored);
    return nullptr;
  }

  void match_tensors(Listing const& listing, std::span<StoredTensor const> tensors,
                     LoadOptions const& options) {
    for (HeldTensor const& held : listing.tensors) {
      if (!is_dropped(held.name(), options)) matches_.push_back({&held});
    }
    std::map<std::string, Match*> by_name;
    for (Match& match : matches_) {
      for (std::string const& name : match.held->names) by_name.emplace(name, &match);
    }
    for (StoredTensor const& stored : tensors) {
      if (Match* const match = find_target(by_name, stored.name, options))
        match->stored.push_back(&stored);
    }
    for (Match const& match : matches_) {
      if (match.stored.empty()) report_.missing.push_back(match.held->name());
    }
    std::erase_if(matches_, [](Match const& match) { return match.stored.empty(); });
  }

  void match_values(Listing const& listing, Values const& values, LoadOptions const& options) {
    std::map<std::string, HeldValue const*> waiting;
    for (HeldValue const& held : listing.values) {
      if (!is_dropped(held.name, options)) waiting.emplace(held.name, &held);
    }
    for (auto const& [name, text] : values) {
      HeldValue const* const held = find_target(waiting, name, options);
      if (held == nullptr) continue;
      try {
        assignments_.push_back(held->parse(text));
      } catch (FileError const& error) {
        throw FileError("the value ", quote(name), " in ", subject_, ' ', error.message());
      }
      waiting.erase(held->name);
    }
    for (auto const& [name, held] : waiting) report_.missing.push_back(name);
  }

  static std::string list_some(std::string_view label, std::span<std::string const> names) {
    if (names.empty()) return "";
    std::vector<std::string> shown;
    for (auto const& name : names.first(std::min<std::size_t>(names.size(), 5)))
      shown.push_back(quote(name));
    std::size_t const more = names.size() - shown.size();
    return concat(label, join(shown), more > 0 ? concat(" and ", more, " more. ") : ". ");
  }

  void require_same_names() const {
    if (report_.missing.empty() && report_.unexpected.empty()) return;
    throw FileError(subject_, " does not match what it is loaded into. ",
                    list_some("It is missing ", report_.missing),
                    list_some("It has the unexpected ", report_.unexpected),
                    "Use the model that saved it, or load with `rename`, `drop` or `strict` off.");
  }

  void require_fit(HeldTensor const& held, StoredTensor const& stored) const {
    std::string const entry = concat(quote(stored.name), " in ", subject_);
    if (stored.per_rank && held.per_rank && stored.shape[0] != held.shape[0]) {
      throw ShapeError(entry, " is per rank, and was saved on ", stored.shape[0],
                       " ranks, but there ", "are ", held.shape[0],
                       ". Use as many, or leave it out with `drop`.");
    }
    if (stored.shape != held.shape) {
      throw ShapeError(entry, " has the shape ", stored.shape, ", but the model's ",
                       quote(held.name()), " has ", held.shape,
                       ". Make the model's sizes match the file's.");
    }
    if (can_cast(stored.dtype, held.dtype)) return;
    throw FileError(entry, " is stored as ", stored.format_dtype, ", which cannot be loaded as ",
                    held.dtype, ". ", casting_rule, ": load it as ", stored.dtype, '.');
  }

  std::string subject_;
  std::vector<Match> matches_;
  std::vector<std::function<void()>> assignments_;
  LoadReport report_;
};

}  // namespace detail
}  // namespace shardlib
