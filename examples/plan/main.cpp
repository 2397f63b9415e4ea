// shardlib-plan: the memory, traffic and time of each way to shard a model on a cluster.

#include <cstdio>
#include <optional>
#include <tuple>

#include "common/exit_status.hpp"
#include "common/flags.hpp"
#include "plan/estimate.hpp"

namespace plan {
namespace {

constexpr int max_ranks = 1 << 20;

struct Request {
  Shapes shapes;
  sl::Tables tables;
  Cluster cluster;
};

/// Such as "1000000x64,5000x128".
sl::Tables tables_from(std::string const& list) {
  sl::Tables tables;
  std::istringstream items{list};
  for (std::string item; std::getline(items, item, ',');) {
    sl::Table table{"table " + std::to_string(tables.all().size() + 1), 0, 0};
    char const* const end = item.data() + item.size();
    char const* const cross = std::from_chars(item.data(), end, table.rows).ptr;
    // A number that is missing or too large leaves its zero.
    if (cross == end || *cross != 'x' || std::from_chars(cross + 1, end, table.width).ptr != end ||
        table.rows == 0 || table.width == 0) {
      throw sl::UsageError("--tables has '", item,
                           "'. Give ROWSxWIDTH, such as 1000000x64, with commas between tables.");
    }
    tables.add(table);
  }
  return tables;
}

std::optional<Request> read_request(int argc, char const* const* argv) {
  examples::Flags flags{
      "Estimates the memory, traffic and time of each way to shard a model, under AdamW."};
  std::filesystem::path model;
  std::filesystem::path tables;
  Cluster cluster;
  flags.begin_group("Model");
  flags
      .path("--model", model, "PATH",
            "A safetensors folder or file, or a GPT-2 or Llama config.json")
      ->required();
  flags.path("--tables", tables, "LIST", "fp32 embedding tables, as ROWSxWIDTH,ROWSxWIDTH");
  flags.number<Index>("--micro-batch-tokens", cluster.tokens, 1, 1 << 30,
                      "In one device's micro-batch");
  flags
      .number("--activations", cluster.activations, 0.0, 1e6,
              "GiB of a device to leave free; by default 15%")
      ->default_str("");
  flags.begin_group("Cluster");
  flags.number("--hosts", cluster.hosts, 1, max_ranks, "How many");
  flags.number("--ranks-per-host", cluster.devices, 1, 1024, "One for each device");
  flags.flag("--cpu", "The ranks are CPUs, which share memory and overlap nothing");
  flags.number("--memory", cluster.memory, 1e-3, 1e6, "GiB on a device");
  flags.number("--memory-bandwidth", cluster.memory_bandwidth, 1e-3, 1e9, "GB/s of that memory");
  flags.number("--host-bandwidth", cluster.host_bandwidth, 1e-3, 1e9,
               "GB/s from a device to others of its host");
  flags.number("--network-bandwidth", cluster.network_bandwidth, 1e-3, 1e9,
               "GB/s from a device to other hosts");
  flags.number("--teraflops", cluster.teraflops, 1e-6, 1e9, "That a device sustains in bf16");
  if (!flags.read(argc, argv)) return std::nullopt;

  cluster.is_cpu = flags.given("--cpu");
  if (!flags.given("--activations")) cluster.activations = 0.15 * cluster.memory;
  if (cluster.activations >= cluster.memory)
    throw sl::UsageError("--activations leaves none of --memory. Lower it.");
  if (cluster.hosts > max_ranks / cluster.devices)
    throw sl::UsageError("that is past the limit of 2^20 ranks. Lower --hosts.");
  return Request{read_shapes(model), tables_from(tables), cluster};
}

std::vector<Estimate> estimates_for(Shapes const& shapes, sl::Tables const& tables,
                                    Cluster const& cluster) {
  std::vector<Estimate> all;
  for (Choice const& choice : choices_for(cluster))
    all.push_back(estimate(shapes, tables, cluster, choice));
  return all;
}

/// What fits, then what rounds least, then what is fastest. Within 2% of that time, what is
/// smallest.
Estimate best_of(std::vector<Estimate> const& all) {
  auto const merit = [](Estimate const& e) {
    return std::tuple{e.shortfall, e.choice.is_lossy(), e.seconds};
  };
  Estimate const fastest = std::ranges::min(all, {}, merit);
  return std::ranges::min(all, {}, [&](Estimate const& e) {
    return std::tuple{e.shortfall, e.choice.is_lossy(), e.seconds > 1.02 * fastest.seconds,
                      e.memory()};
  });
}

void print_table(std::vector<Estimate> const& all) {
  std::printf("%-28s%-48s%-18s%s\n", "", "GiB on a rank", "GB sent in a step", "  estimated");
  std::printf("%-18s%-9s%8s%8s%8s%8s%8s%8s%9s%10s%11s  %s\n", "strategy", "precision", "weights",
              "grads", "AdamW", "buffers", "tables", "total", "in host", "network", "seconds",
              "fits");
  for (Estimate const& e : all) {
    std::printf("%-18s%-9s", e.choice.strategy.c_str(), e.choice.precision.c_str());
    for (double const bytes :
         {e.weights, e.gradients, e.optimizer, e.buffers, e.tables, e.memory()})
      std::printf(" %7.2f", bytes / gibibyte);
    std::printf(" %8.2f %9.2f %10.3f  %s\n", e.within_host / 1e9, e.between_hosts / 1e9, e.seconds,
                e.shortfall > 0 ? "no" : "yes");
  }
}

/// The fewest hosts on which the model fits, and how. More hosts take less of a rank's memory, so
/// it doubles them until it does, and then bisects.
std::optional<std::pair<int, Choice>> smallest_cluster(Request const& request, bool may_be_lossy) {
  Cluster cluster = request.cluster;
  auto const best_with = [&](sl::Tables const& tables) {
    std::vector<Estimate> all = estimates_for(request.shapes, tables, cluster);
    std::erase_if(all, [&](Estimate const& e) { return e.choice.is_lossy() && !may_be_lossy; });
    return best_of(all);
  };
  // Planning tables on very many ranks is slow, so that waits until the rest fits.
  auto const best_on = [&](int hosts) {
    cluster.hosts = hosts;
    Estimate const dense = best_with({});
    return dense.shortfall > 0 ? dense : best_with(request.tables);
  };
  int const most = max_ranks / cluster.devices;
  int too_few = cluster.hosts;
  int enough = std::min(2 * too_few, most);
  for (; best_on(enough).shortfall > 0; enough = std::min(2 * enough, most)) {
    if (enough == most) return std::nullopt;
    too_few = enough;
  }
  while (enough - too_few > 1) {
    int const middle = (too_few + enough) / 2;
    (best_on(middle).shortfall > 0 ? too_few : enough) = middle;
  }
  return std::pair{enough, best_on(enough).choice};
}

void print_smallest_cluster(Request const& request) {
  auto const print = [&](char const* opening, std::pair<int, Choice> const& found) {
    std::printf("%s has %d hosts of %d devices, with %s in %s.\n", opening, found.first,
                request.cluster.devices, found.second.strategy.c_str(),
                found.second.precision.c_str());
  };
  auto const smallest = smallest_cluster(request, true);
  if (!smallest) {
    std::puts(
        "No number of hosts would do, since each rank holds whole units. Use smaller units or "
        "larger devices.");
    return;
  }
  print("The smallest cluster that would do", *smallest);
  if (!smallest->second.is_lossy()) return;
  if (auto const exact = smallest_cluster(request, false)) {
    print("That rounds more. The smallest for exact training", *exact);
  } else {
    std::puts("That rounds more, and no number of hosts would do for exact training.");
  }
}

bool report(Request const& request) {
  Cluster const& cluster = request.cluster;
  std::printf(
      "%lld parameters in %zu tensors, on %d x %d ranks with %.2f GiB each beside activations\n\n",
      static_cast<long long>(request.shapes.model.numel()), request.shapes.model.tensors().size(),
      cluster.hosts, cluster.devices, cluster.memory - cluster.activations);
  if (request.shapes.left_out > 0) {
    std::printf(
        "%.0f elements of integer tensors are left out. If those are quantised weights, give the "
        "unquantised model.\n\n",
        request.shapes.left_out);
  }
  std::vector<Estimate> const all = estimates_for(request.shapes, request.tables, cluster);
  print_table(all);
  Estimate const best = best_of(all);
  if (best.shortfall == 0) {
    std::printf("\nRecommended: %s in %s%s.\n", best.choice.strategy.c_str(),
                best.choice.precision.c_str(),
                best.choice.is_lossy() ? ", which rounds more, since nothing exact fits" : "");
    return true;
  }
  std::printf("\nNothing fits. The closest, %s in %s, is short by %.2f GiB on a rank.\n",
              best.choice.strategy.c_str(), best.choice.precision.c_str(),
              best.shortfall / gibibyte);
  print_smallest_cluster(request);
  return false;
}

}  // namespace
}  // namespace plan

int main(int argc, char** argv) {
  return examples::exit_status_of([&] {
    auto const request = plan::read_request(argc, argv);
    return !request || plan::report(*request) ? 0 : 2;
  });
}
