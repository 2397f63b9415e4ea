#pragma once

#include <algorithm>
#include <cstdio>
#include <iomanip>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "plan/estimate.hpp"

// The meshes that a cluster's ranks can form, and which of them is best.

namespace plan {

struct Candidate {
  Mesh mesh;
  /// The best choice on it, or else why the library would refuse them all.
  std::optional<Estimate> best{};
  std::string refusal{};
};

/// Each tensor degree that divides the ranks, up to those of a host, and the mesh that was asked
/// for. The former split their tokens, which saves activations and adds no traffic.
inline std::vector<Candidate> candidates_for(Request const& request) {
  Mesh const& asked = request.mesh;
  std::vector<Candidate> all;
  for (int degree = 1; degree <= asked.cluster.devices; ++degree) {
    if (asked.cluster.ranks() % degree == 0) all.push_back({{asked.cluster, degree, degree > 1}});
  }
  if (asked.tensor > asked.cluster.devices || (asked.tensor > 1 && !asked.sequence_parallel)) {
    auto const degree_of = [](Candidate const& each) { return each.mesh.tensor; };
    all.insert(std::ranges::lower_bound(all, asked.tensor, {}, degree_of), {asked});
  }
  for (Candidate& candidate : all) {
    try {
      candidate.best = best_of(estimates_for(request, candidate.mesh, request.tables));
    } catch (sl::UsageError const& error) {
      candidate.refusal = error.message();
    }
  }
  return all;
}

/// The best that fits, of those whose tensor lines stay within a host.
inline std::optional<Estimate> suggestion_among(std::vector<Candidate> const& candidates) {
  std::vector<Estimate> fitting;
  for (auto const& [mesh, best, refusal] : candidates) {
    if (best && best->shortfall == 0 && mesh.has_lines_within_hosts()) fitting.push_back(*best);
  }
  if (fitting.empty()) return std::nullopt;
  return best_of(fitting);
}

inline std::string with_decimals(double value, int decimals) {
  return (std::ostringstream{} << std::fixed << std::setprecision(decimals) << value).str();
}

/// The first step of the rule at which a mesh loses.
inline std::string verdict_on(Estimate const& own, std::optional<Estimate> const& suggested) {
  if (own.shortfall > 0) return "short by " + with_decimals(own.shortfall / gibibyte, 2) + " GiB";
  if (!suggested || !own.mesh.has_lines_within_hosts()) return "its tensor axis leaves a host";
  if (own.mesh.name() == suggested->mesh.name()) return "suggested";
  if (own.choice.is_lossy() && !suggested->choice.is_lossy())
    return "fits only with less precision";
  double const lost = 1 - own.tokens_per_second() / suggested->tokens_per_second();
  if (lost >= 0.02 || own.mesh.tensor < suggested->mesh.tensor)
    return with_decimals(100 * lost, 0) + "% slower";
  return own.mesh.tensor > suggested->mesh.tensor ? "as fast, with more tensor ranks"
                                                  : "as fast, with more activations";
}

inline void print_meshes(std::vector<Candidate> const& candidates,
                         std::optional<Estimate> const& suggested) {
  std::printf("\n%-31s%-27s%8s  %-17s\n", "", "the best on it", "GiB on", "GB sent in a step");
  std::printf("%-31s%-18s%-9s%8s%9s%10s%9s%11s  %s\n", "mesh", "strategy", "precision", "a rank",
              "in host", "network", "balance", "tokens/s", "verdict");
  for (auto const& [mesh, best, refusal] : candidates) {
    std::printf("%-30s ", mesh.name().c_str());
    if (!best) {
      std::printf("cannot work: %s\n", refusal.c_str());
      continue;
    }
    std::printf("%-18s%-9s %7.2f %8.2f %9.2f %7.0f%% %10.0f  %s\n", best->choice.strategy.c_str(),
                best->choice.precision.c_str(), best->memory() / gibibyte, best->within_host / 1e9,
                best->between_hosts / 1e9, 100 * best->balance, best->tokens_per_second(),
                verdict_on(*best, suggested).c_str());
  }
  std::puts(
      "\nOf the meshes that fit and keep their tensor axis within a host, the best rounds least, "
      "and then is fastest.\nWithin 2% of that speed, it has the fewest tensor ranks.");
}

}  // namespace plan
