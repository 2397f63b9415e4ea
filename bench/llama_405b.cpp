// llama_405b_bench FOLDER: one rank's set-up for Llama 3.1 405B on 16,384 ranks, with no tensor
// allocated. That is its layout, its plan of a save, and its plan of a load of what 12,288 ranks
// saved. FOLDER gets that checkpoint's manifest and, with holes for values, the files that this
// rank needs.

#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/safetensors_writer.hpp>
#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/steps/commit.hpp>
#include <shardlib/checkpoint/steps/loader.hpp>
#include <shardlib/checkpoint/steps/save_plan.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/plan.hpp>

#include <chrono>
#include <cstdio>

#include "../examples/common/exit_status.hpp"
#include "llama_shapes.hpp"

namespace {

using sl::Index;

constexpr int ranks_now = 16'384;
constexpr int ranks_before = 12'288;
constexpr int measured_rank = 9001;

/// The masters and AdamW's two moments.
class Layout {
 public:
  explicit Layout(int ranks) : plan_{plan_for(ranks)} {
    for (sl::detail::UnitLayout const& layouts : plan_.units) {
      sl::FlatLayout const& unit = layouts.trained;
      for (sl::FlatLayout::Entry const& entry : unit.entries()) {
        for (char const* role : {"", ".exp_avg", ".exp_avg_sq"})
          tensors_.push_back({{entry.info.name + role, entry.info.shape}, &unit, &entry});
      }
    }
  }

  [[nodiscard]] sl::Listing listing(int rank) const {
    std::vector<sl::Shard> shards;
    for (Tensor const& each : tensors_)
      shards.push_back(
          {&each.info, sl::Box::whole(each.info.shape), each.unit->part(*each.entry, rank)});
    return {sl::detail::tensors_of(shards)};
  }

  /// As a save would find it, but with made-up sizes and checksums for the files.
  [[nodiscard]] sl::detail::Manifest manifest() const {
    sl::detail::Manifest made = sl::detail::manifest_of(listing(0), {}, plan_.shard_ranks);
    std::vector<Index> files(static_cast<std::size_t>(plan_.shard_ranks));
    for (auto const& [info, unit, entry] : tensors_) {
      sl::detail::RuleFinder finder;
      for (Index rank = entry->range.begin / unit->slice_size();
           rank * unit->slice_size() < entry->range.end; ++rank) {
        auto const boxes =
            sl::detail::boxes_of_part(sl::Box::whole(info.shape), unit->part(*entry, int(rank)));
        for (sl::Box const& box : boxes) finder.add(info.shape, int(rank), box);
        files[rank] = std::max(files[rank], std::ssize(boxes));
      }
      made.tensors.at(info.name).layout = finder.rule(info.shape);
    }
    for (int rank = 0; rank < plan_.shard_ranks; ++rank) {
      for (Index k = 0; k < files[rank]; ++k) {
        made.files[sl::detail::shard_file_name(rank, k, files[rank])] = {rank, 300'000'000,
                                                                         std::string(16, '0')};
      }
    }
    return made;
  }

 private:
  struct Tensor {
    sl::TensorInfo info;
    sl::FlatLayout const* unit;
    sl::FlatLayout::Entry const* entry;
  };

  static sl::detail::ShardingPlan plan_for(int ranks) {
    sl::Model<> const model = bench::llama_405b();
    return {model, sl::wrap::ByKind{"Block"}.units(model), {}, ranks};
  }

  sl::detail::ShardingPlan plan_;
  std::vector<Tensor> tensors_;
};

std::vector<sl::detail::SafetensorsLayout> files_of(sl::Listing const& listing, int rank) {
  sl::detail::SavePlan const plan{listing, rank};
  std::vector<sl::detail::SafetensorsLayout> files;
  for (auto const& items : plan.shard_files)
    files.push_back(lay_out(shard_header(plan.pieces_in(listing, items))));
  return files;
}

void write_earlier_checkpoint(std::filesystem::path const& folder) {
  Layout const layout{ranks_before};
  sl::detail::Manifest manifest = layout.manifest();
  int const middle = measured_rank * 3 / 4;
  for (int rank = middle - 2; rank <= middle + 3; ++rank) {
    auto const files = files_of(layout.listing(rank), rank);
    for (Index k = 0; k < std::ssize(files); ++k) {
      std::string const name = sl::detail::shard_file_name(rank, k, std::ssize(files));
      sl::detail::write_small_file(folder / name, files[k].prefix);
      resize_file(folder / name, files[k].file_bytes);
      manifest.files.at(name) = {rank, Index(files[k].file_bytes),
                                 sl::detail::checksum_of(files[k].prefix.substr(8))};
    }
  }
  sl::detail::write_small_file(folder / "manifest.json", manifest_json(manifest));
}

void set_up(sl::Group<> const& alone, std::filesystem::path const& folder) {
  Layout const layout{ranks_now};
  sl::Listing const listing = layout.listing(measured_rank);
  if (files_of(listing, measured_rank).empty())
    throw sl::UsageError("the rank would save nothing.");
  sl::detail::TensorIndex const index{folder, false};
  sl::LoadOptions const options;
  sl::detail::LoadPlan const plan{listing, index.tensors(), {}, options, "the checkpoint"};
  sl::AnyGroup const group{alone};
  sl::detail::Loader loader{group, index, options, {}};
  for (auto const& match : plan.matches())
    loader.check(match, false);  // it throws unless the pieces are all there
  if (index.identity().empty()) throw sl::UsageError("the checkpoint has no identity.");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw sl::UsageError("give an empty folder.");
  std::filesystem::path const folder = argv[1];
  // In a process of its own, so that its memory does not count.
  sl::launch(1, {.ranks_as = sl::RanksAs::processes},
             [&](auto& /*alone*/) { write_earlier_checkpoint(folder); });
  auto const began = std::chrono::steady_clock::now();
  sl::launch(1, [&](sl::Group<>& alone) { set_up(alone, folder); });
  std::chrono::duration<double, std::milli> const took = std::chrono::steady_clock::now() - began;
  auto const peak =
      static_cast<double>(sl::detail::read_number("/proc/self/status", "VmHWM:").value_or(0));
  auto const manifest = static_cast<double>(manifest_json(Layout{ranks_now}.manifest()).size());
  std::printf("{\"set_up_ms\": %.0f, \"set_up_mib\": %.1f, \"manifest_mib\": %.2f}\n", took.count(),
              peak / 1024, manifest / (1 << 20));
  examples::require_output_written();

} catch (sl::Error const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
