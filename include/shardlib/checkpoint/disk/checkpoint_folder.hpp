#pragma once

#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/storage/file.hpp>

namespace shardlib::detail {

Manifest read_manifest(Path const& folder);

/// Whether the folder has a manifest that calls itself ours, even if it is damaged, too large or
/// too new.
bool is_checkpoint(Path const& folder);

/// Throws unless deleting the folder would lose nothing but a checkpoint.
void require_only_checkpoint(Path const& path);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/checkpoint_folder.ipp>
#endif
