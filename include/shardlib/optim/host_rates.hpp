#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/core/dtype.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <vector>

namespace shardlib::detail {

/// The numbers in which parameter groups differ.
struct GroupRates {
  double lr;
  double weight_decay;
};

inline void require_in_range(std::string_view what, double value, bool is_fraction = false) {
  if (is_finite(value) && value >= 0 && (!is_fraction || value < 1)) return;
  throw UsageError(what, " is ", value, ". Use a finite number of 0 or more",
                   is_fraction ? " and below 1." : ".");
}

/// The host's side of an optimizer's base rates, one for each group. The constructor gives them,
/// `set_rates` may change them, and a trainer's schedule scales the result.
class HostRates {
 public:
  using Rate = Callback<double(double)>;

  HostRates() = default;
  explicit HostRates(std::span<GroupRates const> groups);

  /// Sets each rate to `rate(the constructor's)`. If that throws, nothing changes.
  void set(Rate rate);
  /// Scales the rates that are set. That is not state, since a trainer does it for each step.
  void schedule(Rate rate);

  [[nodiscard]] Index groups() const { return std::ssize(first_); }
  [[nodiscard]] std::uint64_t hash() const;

  /// Returns the rates for an update, or none if the last update had the same.
  std::span<double const> take_changes();

  /// The change that `set` has made. It applies to the rates of the optimizer that loads it.
  [[nodiscard]] HeldValue state(std::string name);

 private:
  void assign(std::span<double const> from, Rate rate);
  [[nodiscard]] std::vector<double> parse(std::string const& text) const;

  std::vector<double> first_;
  std::vector<double> set_;
  std::vector<double> scheduled_;
  /// Kept so that a schedule allocates nothing.
  std::vector<double> spare_;
  bool is_set_ = false;
  /// No update has had what was set.
  bool is_newly_set_ = false;
  bool has_changed_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/host_rates.ipp>
#endif
