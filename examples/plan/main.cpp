// shardlib-plan: the memory, traffic and time of each way to shard a model on a cluster.

#include <array>
#include <cstdio>
#include <functional>
#include <numeric>
#include <optional>

#include "common/exit_status.hpp"
#include "plan/meshes.hpp"
#include "plan/picture.hpp"

namespace plan {
namespace {

void print_heading(Request const& request) {
  Cluster const& cluster = request.mesh.cluster;
  sl::Model<> const& model = request.shapes.model();
  std::printf("%lld parameters in %zu tensors, on %d x %d ranks with %.2f GiB each%s\n",
              static_cast<long long>(model.numel()), model.tensors().size(), cluster.hosts,
              cluster.devices, cluster.memory - cluster.set_aside,
              request.batches ? "" : " beside activations");
  if (auto const& batches = request.batches) {
    std::printf("Activations are %s, for micro-batches of %lld x %lld tokens.\n",
                request.is_a_run() ? "train_llama's" : "those of an engine that recomputes nothing",
                static_cast<long long>(batches->micro_batch),
                static_cast<long long>(batches->positions));
    if (cluster.set_aside > 0)
      std::printf("Beside them, %.2f GiB of a device stay free: see --activations.\n",
                  cluster.set_aside);
  }
  if (request.shapes.decoder && request.shapes.decoder->deepseek) {
    std::puts(
        "train_llama cannot train this model. Its tensors are those of transformers' model, with "
        "no "
        "multi-token prediction,\nplaced as a Mixtral's are. Routing is taken to be even.");
  }
  if (request.shapes.left_out > 0) {
    std::printf(
        "\n%.0f elements of integer tensors are left out. If those are quantised weights, give the "
        "unquantised model.\n",
        request.shapes.left_out);
  }
  std::printf("\nOn the mesh %s:\n", request.mesh.name().c_str());
}

void print_table(std::vector<Estimate> const& all, bool counts_activations) {
  std::printf("%-28s%-*s%-18s%s\n", "", counts_activations ? 56 : 48, "GiB on a rank",
              "GB sent in a step", "  estimated");
  std::printf("%-18s%-9s%8s%8s%8s%8s%8s%s%8s%9s%10s%11s  %s\n", "strategy", "precision", "weights",
              "grads", "AdamW", "buffers", "tables", counts_activations ? "  activ." : "", "total",
              "in host", "network", "seconds", "fits");
  for (Estimate const& e : all) {
    std::printf("%-18s%-9s", e.choice.strategy.c_str(), e.choice.precision.c_str());
    for (double const bytes : {e.weights, e.gradients, e.optimizer, e.buffers, e.tables})
      std::printf(" %7.2f", bytes / gibibyte);
    if (counts_activations) std::printf(" %7.2f", e.activations / gibibyte);
    Traffic const sent = e.traffic.total();
    std::printf(" %7.2f %8.2f %9.2f %10.3f  %s\n", e.memory() / gibibyte, sent.within_host / 1e9,
                sent.between_hosts / 1e9, e.seconds, e.shortfall > 0 ? "no" : "yes");
  }
}

/// The fewest hosts on which the model fits with only a longer data axis, and how. More hosts take
/// less of a rank's memory, so it doubles them until it does, and then bisects. It gives up
/// once a doubling has helped no choice.
std::optional<Estimate> smallest_cluster(Request const& request, bool may_be_lossy) {
  Mesh mesh = request.mesh;
  // Hosts are added in steps that keep the other axes and the replicas whole.
  int const devices = mesh.cluster.devices;
  int const shard_ranks = std::max(request.flagged.sharding.options.shard_ranks, 1);
  int const replica = mesh.pipeline * mesh.tensor * std::lcm(mesh.expert, shard_ranks);
  int const step = replica / std::gcd(replica, devices);
  auto const all_on = [&](int steps, sl::Tables const& tables) {
    mesh.cluster.hosts = steps * step;
    std::vector<Estimate> all = estimates_for(request, mesh, tables);
    std::erase_if(all, [&](Estimate const& e) { return e.choice.is_lossy() && !may_be_lossy; });
    return all;
  };
  // Planning tables on very many ranks is slow, so that waits until the rest fits.
  auto const best_with = [&](int steps) {
    Estimate const dense = best_of(all_on(steps, {}));
    return dense.shortfall > 0 ? dense : best_of(all_on(steps, request.tables));
  };
  int const most = max_ranks / devices / step;
  int too_few = mesh.cluster.hosts / step;
  int enough = std::min(2 * too_few, most);
  for (std::vector<Estimate> before;; enough = std::min(2 * enough, most)) {
    std::vector<Estimate> dense = all_on(enough, {});
    if (best_of(dense).shortfall == 0) {
      if (best_of(all_on(enough, request.tables)).shortfall == 0) break;
    } else if (std::ranges::equal(dense, before, std::greater_equal{}, &Estimate::shortfall,
                                  &Estimate::shortfall)) {
      return std::nullopt;
    }
    if (enough == most) return std::nullopt;
    too_few = enough;
    before = std::move(dense);
  }
  while (enough - too_few > 1) {
    int const middle = (too_few + enough) / 2;
    (best_with(middle).shortfall > 0 ? too_few : enough) = middle;
  }
  return best_with(enough);
}

std::string name_of(Choice const& choice) {
  return choice.strategy + (choice.precision == "as given" ? " " : " in ") + choice.precision;
}

void print_smallest_cluster(Request const& request) {
  auto const print = [&](char const* opening, Estimate const& found) {
    std::printf("%s has %d hosts of %d devices, with %s.\n", opening, found.mesh.cluster.hosts,
                found.mesh.cluster.devices, name_of(found.choice).c_str());
  };
  auto const smallest = smallest_cluster(request, true);
  if (!smallest) {
    sl::Strategy const strategy = request.flagged.sharding.options.strategy;
    if (strategy == sl::Strategy::hybrid_shard || strategy == sl::Strategy::no_shard) {
      std::puts(
          "No number of hosts would do, since more only add replicas. Use --strategy full_shard.");
      return;
    }
    bool const has_experts =
        request.shapes.decoder && request.shapes.decoder->config.experts > request.mesh.expert;
    std::printf(
        "No number of hosts would do, since each rank holds whole units%s. Use %s%s or larger "
        "devices.\n",
        request.batches ? " and its activations" : "", has_experts ? "more expert ranks, " : "",
        request.batches ? "more tensor or pipeline ranks, a smaller micro-batch" : "smaller units");
    return;
  }
  print("The smallest cluster that would do", *smallest);
  if (!smallest->choice.is_lossy() || !request.tries_other_choices) return;
  if (auto const exact = smallest_cluster(request, false)) {
    print("That rounds more. The smallest for exact training", *exact);
  } else {
    std::puts("That rounds more, and no number of hosts would do for exact training.");
  }
}

void print_recommendation(Request const& request, Estimate const& best) {
  if (best.shortfall > 0) {
    std::printf("\nNothing fits. The closest, %s, is short by %.2f GiB on a rank.\n",
                name_of(best.choice).c_str(), best.shortfall / gibibyte);
    print_smallest_cluster(request);
  } else if (request.tries_other_choices) {
    std::printf("\nRecommended: %s%s.\n", name_of(best.choice).c_str(),
                best.choice.is_lossy() ? ", which rounds more, since nothing exact fits" : "");
  }
}

/// What only a pipeline or an expert axis brings: the traffic of each axis, and the waiting.
void print_axes(Request const& request, Estimate const& best) {
  Mesh const& mesh = best.mesh;
  if (mesh.pipeline == 1 && mesh.expert == 1) return;
  std::printf("\nUnder %s, the most that a rank sends in a step:\n%-10s%8s%14s%14s\n",
              name_of(best.choice).c_str(), "axis", "ranks", "GB in host", "GB network");
  AxisTraffic const& sent = best.traffic;
  std::array const by_axis{sent.pipeline, sent.data, sent.expert, sent.tensor};
  sl::MeshShape const shape = mesh.shape();
  for (std::size_t axis = 0; axis < by_axis.size(); ++axis) {
    std::printf("%-10s%8d%14.2f%14.2f\n", shape.axes[axis].name.c_str(), shape.axes[axis].size,
                by_axis.at(axis).within_host / 1e9, by_axis.at(axis).between_hosts / 1e9);
  }
  if (mesh.pipeline == 1) return;
  Workload const work = workload_of(request, mesh);
  std::printf(
      "With %lld micro-batches a step under %s, the busiest rank idles for %.1f%% of it.\nPlace %d "
      "of the pipeline holds most, and keeps %d of them alive.\n",
      static_cast<long long>(work.rounds), lm::name_of(mesh.schedule), 100 * best.idle, best.place,
      work.places[best.place].live_micro_batches());
}

/// The flags that make train_llama do what was estimated, and what its fullest rank then reports.
void print_run(Request const& request, Estimate const& run) {
  Batches const batches = request.batches.value_or(Batches{});
  constexpr double mebibyte = 1 << 20;
  Mesh const& mesh = run.mesh;
  std::string flags = sl::detail::concat(
      mesh.flags(), " --seq ", batches.positions, " --micro-batch ", batches.micro_batch,
      " --global-batch ", static_cast<Index>(run.tokens) / batches.positions, run.choice.flags);
  // The trainer's default depends on whether there is a pipeline.
  if (std::max(mesh.pipeline, request.mesh.pipeline) > 1 &&
      flags.find("--strategy") == std::string::npos)
    flags += " --strategy " + run.choice.strategy;
  if (run.choice.has_two_levels)
    flags += " --ranks-per-host " + std::to_string(mesh.data_ranks_per_host());
  if (request.average_decay) flags += sl::detail::concat(" --ema ", *request.average_decay);
  // The trainer wants to be told what becomes of a model's own dropout.
  if (request.shapes.decoder && request.shapes.decoder->config.attention_dropout > 0)
    flags += " --dropout 0";
  Cluster const& cluster = mesh.cluster;
  char const* const program = cluster.is_cpu ? "train_llama" : "train_llama_cuda";
  if (cluster.hosts == 1) {
    std::printf("  %s --ranks %d%s\n", program, cluster.ranks(), flags.c_str());
  } else {
    std::string const devices =
        cluster.is_cpu ? "--mpi=pmix" : "--gpus-per-node " + std::to_string(cluster.devices);
    std::printf("  srun --nodes %d --ntasks-per-node %d %s %s%s\n", cluster.hosts, cluster.devices,
                devices.c_str(), program, flags.c_str());
  }
  std::printf(
      "  memory: %.1f MiB (state %.1f, buffers %.1f, activations %.1f) on the fullest rank\n",
      (run.state() + run.buffers + run.activations) / mebibyte, run.state() / mebibyte,
      run.buffers / mebibyte, run.activations / mebibyte);
}

std::optional<Estimate> suggest_mesh(Request const& request, Decoder const& decoder) {
  std::vector<Candidate> const candidates = candidates_for(request, decoder);
  std::optional<Estimate> suggested = suggestion_among(candidates);
  print_meshes(candidates, suggested);
  if (!suggested) {
    std::puts("None of those fits.");
    return std::nullopt;
  }
  std::printf("Suggested mesh: %s, with %s.\n", suggested->mesh.name().c_str(),
              name_of(suggested->choice).c_str());
  if (request.is_a_run()) print_run(request, *suggested);
  return suggested;
}

/// Returns whether anything fits on the mesh that was asked for.
bool report(Request const& request) {
  std::vector<Estimate> const all = estimates_for(request, request.mesh, request.tables);
  Estimate const best = best_of(all);
  print_heading(request);
  print_table(all, request.batches.has_value());
  print_recommendation(request, best);
  print_axes(request, best);
  if (request.is_a_run()) {
    std::puts("\nWith the flags as given:");
    Workload const work = workload_of(request, request.mesh);
    print_run(request, estimate(request, request.mesh, work, request.flagged, {}));
  }
  std::optional<Decoder> const& decoder = request.shapes.decoder;
  auto const suggested = decoder ? suggest_mesh(request, *decoder) : std::nullopt;
  print_picture(request, request.names_mesh ? best : suggested.value_or(best));
  return best.shortfall == 0;
}

}  // namespace
}  // namespace plan

int main(int argc, char** argv) {
  return examples::exit_status_of([&] {
    auto const request = plan::read_request(argc, argv);
    return !request || plan::report(*request) ? 0 : 2;
  });
}
