#pragma once

#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/format/row_formats.hpp>
#include <shardlib/checkpoint/format/safetensors_format.hpp>
#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/checkpoint/format/windows.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardlib::detail {

/// One entry of a model's weight files, and what it is made from.
struct WeightEntry {
  /// What is written of the values. A file has its scales before its codes, so a block-scaled
  /// tensor is streamed once for each.
  enum class Form : std::uint8_t { values, codes, scales, packed_rows };

  HeaderEntry header;
  StreamedTensor streamed;
  Form form = Form::values;
  /// That of `packed_rows`.
  RowFormat row_format{};
};

/// Which tensors go in which files of a Hugging Face folder. It depends only on their names and
/// sizes, so an export from any ranks and a merge write the same bytes.
struct WeightPlan {
  struct File {
    std::string name;
    /// The length and the padded header.
    std::string prefix;
    /// They are in the order of their bytes.
    std::vector<WeightEntry> entries;
  };

  WeightPlan() = default;

  /// Fills files in the order of the names, as transformers does in the order of a model. `values`
  /// go in the first. `scaled_tile` is for the config, and the entries whose form needs one.
  /// @throws UsageError for a limit of zero, or a name that cannot be written.
  WeightPlan(std::vector<WeightEntry> entries, Values const& values, std::uint64_t max_file_bytes,
             std::optional<Shape> const& scaled_tile = {});

  [[nodiscard]] std::vector<HeaderEntry> headers() const;
  [[nodiscard]] std::vector<StreamedFile> streamed() const;

  /// There is at least one.
  std::vector<File> files;
  /// The names in each file. A single file is written with no index.
  WeightIndex index;
  /// The bytes of all tensors, without the headers.
  std::uint64_t total_bytes = 0;
  std::optional<Shape> tile;
};

/// The two entries of a tensor that is quantised as it is written.
std::vector<WeightEntry> scaled_weight_entries(std::string const& name, std::size_t source,
                                               Shape const& shape, Shape const& tile);

/// The entry of a matrix whose rows are quantised as they are written.
WeightEntry packed_weight_entry(std::string const& name, std::size_t source, Shape const& shape,
                                RowFormat format);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/weight_plan.ipp>
#endif
