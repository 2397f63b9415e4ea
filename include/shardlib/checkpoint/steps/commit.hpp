#pragma once

#include <shardlib/checkpoint/disk/catalogue.hpp>
#include <shardlib/checkpoint/disk/staging_folder.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
#include <shardlib/checkpoint/steps/listing.hpp>

#include <string>
#include <vector>

// Rank 0 makes the manifest from the files as it finds them, so it never publishes a checkpoint
// that it could not open.

namespace shardlib::detail {

/// What is known of a checkpoint before it is written.
struct Draft {
  /// With no files and no layout rules yet.
  Manifest manifest;
  /// Each rank's number of shard files.
  std::vector<std::ptrdiff_t> file_counts;
  bool has_whole_file = false;
  SideFiles side_files;
};

inline Manifest manifest_of(Listing const& listing, Values values, int ranks) {
  Manifest manifest{.ranks = ranks, .values = std::move(values)};
  for (HeldTensor const& held : listing.tensors) {
    for (std::string const& name : held.names) {
      StoredTensor& tensor = manifest.tensors[name].tensor;
      tensor = stored_as(name, held.shape, held.stored_dtype);
      tensor.per_rank = held.per_rank;
    }
  }
  return manifest;
}

inline void write_manifest(Path const& folder, Draft const& draft) {
  Manifest manifest = draft.manifest;
  FileSet files;
  Catalogue found;
  std::vector<int> rank_of;
  auto const enter = [&](std::string const& name, int rank) {
    std::size_t const file = files.add(folder / name);
    found.add_all(files, file);
    manifest.files[name] = {rank, files.header(file).file_bytes, files.header(file).checksum};
    rank_of.push_back(rank);
  };
  if (draft.has_whole_file) enter(std::string{weights_name}, 0);
  for (int rank = 0; rank < manifest.ranks; ++rank) {
    Index const count = draft.file_counts[static_cast<std::size_t>(rank)];
    for (Index k = 0; k < count; ++k) enter(shard_file_name(rank, k, count), rank);
  }
  for (auto& [name, entry] : manifest.tensors) {
    Shape const& shape = entry.tensor.shape;
    auto const saved = found.entries().find(name);
    std::span<PieceInFile const> pieces;
    if (saved != found.entries().end()) pieces = saved->second.pieces;
    require_tiling(files, folder, entry.tensor, Box::whole(shape), pieces);
    std::vector<RankedBox> boxes;
    for (auto const& [file, piece] : pieces) boxes.push_back({rank_of[file], piece->box});
    if (!boxes.empty()) entry.layout = LayoutRule::infer(shape, boxes);
  }
  for (auto const& [name, content] : draft.side_files) {
    write_small_file(folder / name, content);
    manifest.files[name] = {{}, std::ssize(content), checksum_of(content)};
  }
  write_small_file(folder / manifest_name, manifest_json(manifest));
  read_manifest(folder);  // one past the reader's limits fails now, and not on resuming
}

}  // namespace shardlib::detail
