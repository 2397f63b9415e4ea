// The fuzzers, as one program so that they are compiled once. tests/fuzz/run drives it.
//
//   fuzz --list
//   fuzz --target=NAME --write-seeds=FOLDER
//   fuzz --target=NAME [libFuzzer's arguments, such as the file of a finding]

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "fuzz/checkpoints.hpp"
#include "fuzz/datasets.hpp"
#include "fuzz/layouts.hpp"
#include "fuzz/pytorch_files.hpp"
#include "fuzz/scaling.hpp"
#include "fuzz/start_up.hpp"

namespace fuzz {
namespace {

constexpr std::array<Target, 13> targets{{
    {"safetensors", run_safetensors, safetensors_seeds},
    {"index", run_index, index_seeds},
    {"manifest", run_manifest, manifest_seeds},
    {"scaling", run_scaling, scaling_seeds},
    {"pickle", run_pickle, pickle_seeds},
    {"torch_file", run_torch_file, torch_file_seeds},
    {"distributed", run_distributed, distributed_seeds},
    {"placement", run_placement, placement_seeds},
    {"plan", run_plan, plan_seeds},
    {"launcher", run_launcher, launcher_seeds},
    {"start_up", run_start_up, start_up_seeds},
    {"tokens", run_tokens, token_seeds},
    {"graph", run_graph, graph_seeds},
}};

Target const* chosen = nullptr;

/// libFuzzer passes over arguments that start with two dashes.
std::optional<std::string_view> option(std::span<char*> arguments, std::string_view prefix) {
  for (std::string_view const argument : arguments) {
    if (argument.starts_with(prefix)) return argument.substr(prefix.size());
  }
  return std::nullopt;
}

/// Returns only if there is fuzzing to do.
void start(std::span<char*> arguments) {
  if (option(arguments, "--list")) {
    for (Target const& target : targets) std::puts(std::string{target.name}.c_str());
    std::exit(0);
  }
  chosen = std::ranges::find(targets, option(arguments, "--target=").value_or(""), &Target::name);
  if (chosen == targets.end()) {
    std::fputs("Give --target=NAME, with one of the names that --list prints.\n", stderr);
    std::exit(2);
  }
  if (auto const folder = option(arguments, "--write-seeds=")) {
    int number = 0;
    for (std::string const& seed : chosen->seeds())
      put(fs::path{*folder} / concat("seed-", ++number), seed);
    std::exit(0);
  }
}

}  // namespace
}  // namespace fuzz

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  fuzz::start({*arguments, static_cast<std::size_t>(*count)});
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(std::uint8_t const* data, std::size_t size) {
  fuzz::chosen->run({reinterpret_cast<char const*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
