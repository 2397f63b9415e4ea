#pragma once

#include <shardlib/checkpoint/disk/file_set.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/steps/commit.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
#include <shardlib/core/box_geometry.hpp>
#include <shardlib/storage/staging_folder.hpp>

#include <map>
#include <string>

namespace shardlib::detail {

SHARDLIB_BODY Manifest manifest_of(Listing const& listing, Values values, int ranks) {
  Manifest manifest{.ranks = ranks, .values = std::move(values)};
  for (ListedTensor const& held : listing.tensors) {
    for (std::string const& name : held.names) {
      StoredTensor& tensor = manifest.tensors[name].tensor;
      tensor = stored_as(name, held.shape, held.stored_dtype);
      tensor.per_rank = held.per_rank;
    }
  }
  return manifest;
}

[[noreturn]] inline void refuse_written(Path const& folder, std::string const& tensor) {
  throw FileError("the files in ", quote_path(folder), " do not hold ", quote(tensor),
                  " as it was written. Check that nothing else writes there, and save again.");
}

SHARDLIB_BODY void write_manifest(Path const& folder, Draft const& draft) {
  Manifest manifest = draft.manifest;
  struct Found {
    RuleFinder layout;
    std::uint64_t marks = 0;
  };
  std::map<std::string_view, Found> found;
  // One header at a time, so that the memory grows with the tensors plus the files.
  auto const enter = [&](std::string const& name, int rank) {
    FileSet file;
    FileSet::Header const& header = file.header(file.add(folder / name));
    manifest.files[name] = {rank, header.file_bytes, header.checksum};
    for (StoredPiece const& piece : header.pieces) {
      auto const entry = manifest.tensors.find(piece.name);
      if (entry == manifest.tensors.end()) refuse_written(folder, piece.name);
      require_part_of(file, entry->second.tensor, piece);
      Found& own = found[entry->first];
      own.marks += tiling_mark(piece.box);
      own.layout.add(entry->second.tensor.shape, rank, piece.box);
    }
  };
  if (draft.has_whole_file) enter(std::string{weights_name}, 0);
  for (int rank = 0; rank < manifest.ranks; ++rank) {
    Index const count = draft.file_counts[static_cast<std::size_t>(rank)];
    for (Index k = 0; k < count; ++k) enter(shard_file_name(rank, k, count), rank);
  }
  for (auto& [name, entry] : manifest.tensors) {
    Shape const& shape = entry.tensor.shape;
    if (found[name].marks != tiling_mark(Box::whole(shape))) refuse_written(folder, name);
    entry.layout = found[name].layout.rule(shape);
  }
  for (auto const& [name, content] : draft.side_files) {
    write_small_file(folder / name, content);
    manifest.files[name] = {{}, std::ssize(content), checksum_of(content)};
  }
  write_small_file(folder / manifest_name, manifest_json(manifest));
  read_manifest(folder);  // one past the reader's limits fails now, and not on resuming
}

}  // namespace shardlib::detail
