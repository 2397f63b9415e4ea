#pragma once

#include <algorithm>
#include <cstdio>
#include <iomanip>
#include <optional>
#include <sstream>
#include <string>
#include <tuple>
#include <utility>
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

/// The sizes to try for an axis beside the mesh's others, each at least `growth` times the last.
inline std::vector<Mesh> along(Mesh mesh, int Mesh::* axis, int most, int growth) {
  std::vector<Mesh> meshes;
  for (mesh.*axis = 1; mesh.*axis <= most; ++(mesh.*axis)) {
    if (mesh.divides_ranks() && (meshes.empty() || mesh.*axis >= growth * (meshes.back().*axis)))
      meshes.push_back(mesh);
  }
  return meshes;
}

inline std::vector<Estimate> suitable_among(std::vector<Candidate> const& candidates) {
  std::vector<Estimate> suitable;
  for (auto const& [mesh, best, refusal] : candidates) {
    if (best && mesh.has_lines_within_hosts()) suitable.push_back(*best);
  }
  return suitable;
}

/// The mesh that was asked for, and others. The expert, tensor and pipeline axes vary in turn, each
/// from the best mesh so far. Tensor ranks split their tokens, which saves activations and adds no
/// traffic.
inline std::vector<Candidate> candidates_for(Request const& request, Decoder const& decoder) {
  std::vector<Candidate> all;
  auto const add = [&](Mesh const& mesh) {
    if (std::ranges::any_of(all, [&](auto const& old) { return old.mesh.name() == mesh.name(); }))
      return;
    try {
      all.push_back({mesh, best_on(request, mesh)});
    } catch (sl::UsageError const& error) {
      all.push_back({mesh, std::nullopt, std::string{error.message()}});
    }
  };
  auto const vary = [&](int Mesh::* axis, int most, int growth) {
    std::vector<Estimate> const so_far = suitable_among(all);
    for (Mesh mesh :
         along(so_far.empty() ? request.mesh : best_of(so_far).mesh, axis, most, growth)) {
      mesh.sequence_parallel = mesh.tensor > 1;
      add(mesh);
    }
  };
  Mesh asked = request.mesh;
  if (asked.tensor == 1) asked.sequence_parallel = false;
  add(asked);
  vary(&Mesh::expert, decoder.config.experts, 2);
  vary(&Mesh::tensor, asked.cluster.devices, 1);
  vary(&Mesh::pipeline, decoder.config.layers / asked.chunks, 2);
  std::ranges::sort(all, {}, [](Candidate const& each) {
    Mesh const& mesh = each.mesh;
    return std::tuple{mesh.pipeline, mesh.tensor, mesh.expert, mesh.sequence_parallel};
  });
  return all;
}

/// The best that fits, of those whose tensor lines stay within a host.
inline std::optional<Estimate> suggestion_among(std::vector<Candidate> const& candidates) {
  std::vector<Estimate> fitting = suitable_among(candidates);
  std::erase_if(fitting, [](Estimate const& each) { return each.shortfall > 0; });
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
  Mesh const& best = suggested->mesh;
  for (auto const& [name, axis] : {std::pair{lm::pipeline_axis, &Mesh::pipeline},
                                   {lm::tensor_axis, &Mesh::tensor},
                                   {lm::expert_axis, &Mesh::expert}}) {
    if (lost >= 0.02 || own.mesh.*axis < best.*axis)
      return with_decimals(100 * lost, 0) + "% slower";
    if (own.mesh.*axis > best.*axis)
      return sl::detail::concat("as fast, with more ", name, " ranks");
  }
  return "as fast, with more activations";
}

inline void print_meshes(std::vector<Candidate> const& candidates,
                         std::optional<Estimate> const& suggested) {
  int width = 0;
  for (Candidate const& each : candidates)
    width = std::max(width, static_cast<int>(each.mesh.name().size()) + 2);
  std::printf("\n%-*s%-27s%8s  %-17s\n", width, "", "the best on it", "GiB on",
              "GB sent in a step");
  std::printf("%-*s%-18s%-9s%8s%9s%10s%9s%6s%11s  %s\n", width, "mesh", "strategy", "precision",
              "a rank", "in host", "network", "balance", "idle", "tokens/s", "verdict");
  for (auto const& [mesh, best, refusal] : candidates) {
    std::printf("%-*s", width, mesh.name().c_str());
    if (!best) {
      std::printf("cannot work: %s\n", refusal.c_str());
      continue;
    }
    Traffic const sent = best->traffic.total();
    std::printf("%-18s%-9s %7.2f %8.2f %9.2f %7.0f%% %4.0f%% %10.0f  %s\n",
                best->choice.strategy.c_str(), best->choice.precision.c_str(),
                best->memory() / gibibyte, sent.within_host / 1e9, sent.between_hosts / 1e9,
                100 * best->balance, 100 * best->idle, best->tokens_per_second(),
                verdict_on(*best, suggested).c_str());
  }
  std::puts(
      "\nOf the meshes that fit and keep their tensor axis within a host, the best rounds least, "
      "and then is fastest.\nWithin 2% of that speed, it has the fewest pipeline ranks, then "
      "tensor "
      "ranks, then expert ranks.");
}

}  // namespace plan
