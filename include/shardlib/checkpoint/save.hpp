#pragma once

#include <shardlib/checkpoint/entries.hpp>
#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/checkpoint/views.hpp>
#include <shardlib/core/random.hpp>

#include <filesystem>

namespace shardlib {

/// Collective. Writes a checkpoint folder, and returns when it is durable. Every rank must see the
/// folder's parent, which is made if need be.
///
/// The checkpoint appears whole or not at all, and replaces only another checkpoint. An error on
/// any rank is thrown on all.
/// @throws FileError if the folder cannot be written, or is not the same one on every rank.
/// @throws MismatchError if ranks differ in their entries, or in a value that should be the same.
/// @throws UsageError between a backward pass and its step.
void save(AnyGroup const& group, std::filesystem::path const& folder, State const& state,
          SaveOptions const& options = {});

/// Collective. Throws what `save` would for a state that is past a limit of the format, so that a
/// run can fail before it trains. It writes nothing.
void check_savable(AnyGroup const& group, State const& state);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/save.ipp>
#endif
