#pragma once

#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/checkpoint/listing.hpp>
#include <shardlib/checkpoint/options.hpp>

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

inline constexpr std::string_view remedy_of_load =
    "Use the model that saved it, or load with `rename`, `drop` or `strict` off.";

/// Says what fills each entry of a state, and checks names, shapes and dtypes. It reads no tensor
/// and needs no other rank.
class LoadPlan {
 public:
  struct Match {
    ListedTensor const* held;
    /// What fills it. If there are several, as for a tied tensor's names, they must be equal.
    std::vector<StoredTensor const*> stored{};
  };

  LoadPlan() = default;

  /// `subject` names what is stored, in errors. `unread` describes stored objects whose tensors
  /// cannot be read. `remedy` ends the error for names that do not match.
  LoadPlan(Listing const& listing, std::span<StoredTensor const> tensors, Values const& values,
           LoadOptions const& options, std::string subject, Values const& unread = {},
           std::string_view remedy = remedy_of_load);

  [[nodiscard]] std::span<Match const> matches() const { return matches_; }
  [[nodiscard]] std::vector<ListedTensor const*> written() const;
  [[nodiscard]] LoadReport const& report() const { return report_; }

  void assign_values() const;

  /// What ranks must agree on, a line for each tensor.
  [[nodiscard]] std::string description() const;

 private:
  void match_tensors(Listing const& listing, std::span<StoredTensor const> tensors,
                     LoadOptions const& options);
  /// Refuses to load some of a tensor's moments without the rest and its count of updates, and
  /// passes over the count of a tensor whose moments are not loaded.
  void keep_state_together(Listing const& listing);
  /// Where the parts of a cut tensor each store its count, they must be equal, as tied names must.
  void tie_shared_counts();
  void match_values(Listing const& listing, Values const& values, LoadOptions const& options);
  void require_same_names(Values const& unread, std::string_view remedy) const;
  void require_fit(ListedTensor const& held, StoredTensor const& stored) const;

  std::string subject_;
  std::vector<Match> matches_;
  std::vector<std::function<void()>> assignments_;
  LoadReport report_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/load_plan.ipp>
#endif
