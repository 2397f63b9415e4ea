#pragma once

#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/checkpoint/listing.hpp>
#include <shardlib/checkpoint/options.hpp>
#include <shardlib/storage/file.hpp>

#include <vector>

// Rank 0 makes the manifest from the files as it finds them, so it never publishes a checkpoint
// that it could not open.

namespace shardlib::detail {

/// What is known of a checkpoint before it is written.
struct Draft {
  /// The manifest, with no files and no layout rules yet.
  Manifest manifest;
  /// Each rank's number of shard files.
  std::vector<std::ptrdiff_t> file_counts;
  bool has_whole_file = false;
  SideFiles side_files;
};

Manifest manifest_of(Listing const& listing, Values values, int ranks);

void write_manifest(Path const& folder, Draft const& draft);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/commit.ipp>
#endif
