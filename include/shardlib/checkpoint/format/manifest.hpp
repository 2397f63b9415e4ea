#pragma once

#include <shardlib/checkpoint/format/layout_rule.hpp>
#include <shardlib/checkpoint/format/safetensors_format.hpp>
#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/core/json.hpp>

#include <map>
#include <optional>
#include <string>
#include <vector>

// manifest.json, which makes a folder a checkpoint. docs/checkpoint_format.md specifies it.

namespace shardlib::detail {

inline constexpr std::string_view manifest_name = "manifest.json";
inline constexpr std::uint64_t format_version = 1;

inline constexpr std::size_t max_value_bytes = std::size_t{1} << 20;

/// Throws if side files pass their limit. `bytes` is the total so far, with the file `name`.
void require_side_files_fit(std::string_view name, std::uint64_t bytes);

struct Manifest {
  struct FileEntry {
    /// The rank that wrote it. A side file has none.
    std::optional<Index> rank{};
    Index bytes = 0;
    /// The checksum of the header, which holds those of the values, or of all of a side file.
    std::string checksum{};
  };

  struct TensorEntry {
    StoredTensor tensor{};
    LayoutRule layout{};
  };

  /// The version that the file states, which is kept because the checksum covers it.
  std::uint64_t version = format_version;
  Index ranks = 0;
  std::map<std::string, FileEntry> files{};
  std::map<std::string, TensorEntry> tensors{};
  Values values{};
};

/// The one spelling of a manifest, up to its checksum, which is taken over this text. A manifest
/// that an editor has laid out anew therefore still passes.
std::string canonical_text(Manifest const& manifest);
std::string manifest_json(Manifest const& manifest);

/// The version that a manifest claims, even if the rest is damaged. Empty if it is not ours.
std::optional<std::uint64_t> claimed_version(std::string_view text);

/// @throws FileError that starts with `subject`.
Manifest parse_manifest(std::string_view text, std::string const& subject);

/// The same, but it returns the stated checksum too, and does not compare it.
std::pair<Manifest, std::string> parse_unverified_manifest(std::string_view text,
                                                           std::string const& subject);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/manifest.ipp>
#endif
