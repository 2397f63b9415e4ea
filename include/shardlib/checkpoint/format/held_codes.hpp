#pragma once

#include <shardlib/checkpoint/format/weight_plan.hpp>

#include <optional>
#include <span>
#include <string_view>

// A state holds narrow floats as uint8, and so do its checkpoints. Other programs would take such
// bytes for whole numbers, so a model's files must call them what they are.

namespace shardlib::detail {

/// Gives the dtype E4M3 to each uint8 X whose X_scale_inv fits it. `config` is the model's, or is
/// empty. `view_tile` is that of the entries that are quantised as they are written.
/// @returns The tile that the config must be made to state, if any.
/// @throws UsageError for bytes that may be narrow floats of some other kind.
std::optional<Shape> label_held_codes(std::span<WeightEntry> entries, std::string_view config,
                                      std::optional<Shape> const& view_tile = {});

/// The first tensor that a config of plain weights would be untrue of, or null.
HeaderEntry const* find_quantized(std::span<HeaderEntry const> tensors);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/held_codes.ipp>
#endif
