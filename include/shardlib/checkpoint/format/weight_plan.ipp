#pragma once

#include <shardlib/checkpoint/format/safetensors_writer.hpp>
#include <shardlib/checkpoint/format/scaled_tiles.hpp>
#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/checkpoint/format/weight_plan.hpp>
#include <shardlib/core/json_limits.hpp>

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

namespace shardlib::detail {

/// Entries that go in one file.
struct EntryBundle {
  std::vector<WeightEntry> entries{};
  std::uint64_t bytes = 0;
};

/// Only a tensor and its scales are never parted, since a loader may take one file at a time.
inline std::vector<EntryBundle> fill_files(std::vector<WeightEntry> entries, std::uint64_t limit) {
  std::map<std::string, EntryBundle> by_name;
  for (WeightEntry& entry : entries) {
    std::string name = entry.header.name;
    if (name.ends_with(scales_suffix)) name.resize(name.size() - scales_suffix.size());
    EntryBundle& bundle = by_name[name];
    bundle.bytes += static_cast<std::uint64_t>(entry.header.bytes.size());
    bundle.entries.push_back(std::move(entry));
  }
  std::vector<EntryBundle> files;
  EntryBundle open;
  for (auto& [name, bundle] : by_name) {
    if (bundle.bytes > limit) {
      files.push_back(std::move(bundle));
      continue;
    }
    if (bundle.bytes > limit - open.bytes) files.push_back(std::exchange(open, {}));
    open.bytes += bundle.bytes;
    std::ranges::move(bundle.entries, std::back_inserter(open.entries));
  }
  if (!open.entries.empty() || files.empty()) files.push_back(std::move(open));
  return files;
}

inline WeightPlan::File lay_out_file(std::string name, std::vector<WeightEntry> entries,
                                     Values values) {
  for (WeightEntry const& entry : entries) {
    if (entry.form == WeightEntry::Form::packed_rows)
      values[concat(entry.header.name, row_format_suffix)] = to_string(entry.row_format);
  }
  SafetensorsHeader header = plain_header(values);
  for (WeightEntry const& entry : entries) header.tensors.push_back(entry.header);
  SafetensorsLayout layout = lay_out(std::move(header));
  for (WeightEntry& entry : entries)
    entry.header = *find_by_name(layout.tensors, entry.header.name);
  std::ranges::sort(entries, {}, [](WeightEntry const& entry) { return entry.header.bytes.begin; });
  return {std::move(name), std::move(layout.prefix), std::move(entries)};
}

SHARDLIB_BODY WeightPlan::WeightPlan(std::vector<WeightEntry> entries, Values const& values,
                                     std::uint64_t max_file_bytes,
                                     std::optional<Shape> const& scaled_tile)
    : tile{scaled_tile} {
  if (max_file_bytes == 0)
    throw UsageError("`max_file_bytes` is 0. Give the most bytes that one file should hold.");
  std::vector<EntryBundle> bundles = fill_files(std::move(entries), max_file_bytes);
  for (EntryBundle& bundle : bundles) {
    std::string const name = weight_file_name(std::ssize(files), std::ssize(bundles));
    for (WeightEntry const& entry : bundle.entries) index[name].push_back(entry.header.name);
    total_bytes += bundle.bytes;
    files.push_back(
        lay_out_file(name, std::move(bundle.entries), files.empty() ? values : Values{}));
  }
  if (files.size() == 1) return;
  if (auto const fault = find_passed_limit(index_json(index, total_bytes)))
    throw FileError("the index to be written ", *fault, ". Use fewer tensors, or shorter names.");
}

SHARDLIB_BODY std::vector<HeaderEntry> WeightPlan::headers() const {
  std::vector<HeaderEntry> all;
  for (File const& file : files) {
    for (WeightEntry const& entry : file.entries) all.push_back(entry.header);
  }
  return all;
}

SHARDLIB_BODY std::vector<StreamedFile> WeightPlan::streamed() const {
  std::vector<StreamedFile> all;
  for (File const& file : files) {
    all.emplace_back();
    for (WeightEntry const& entry : file.entries) all.back().push_back(entry.streamed);
  }
  return all;
}

SHARDLIB_BODY std::vector<WeightEntry> scaled_weight_entries(std::string const& name,
                                                             std::size_t source, Shape const& shape,
                                                             Shape const& tile) {
  StreamedTensor bands{source, shape, DType::float32};
  if (shape.numel() > 0) {
    Index const rows = shape[shape.ndim() - 2];
    Index const columns = shape[shape.ndim() - 1];
    bands.grain = std::min(tile[0], rows) * columns;
    bands.period = rows * columns;
  }
  auto const [codes, scales] = scaled_entries(name, shape, tile);
  return {{codes, bands, WeightEntry::Form::codes}, {scales, bands, WeightEntry::Form::scales}};
}

SHARDLIB_BODY WeightEntry packed_weight_entry(std::string const& name, std::size_t source,
                                              Shape const& shape, RowFormat format) {
  Shape const stored{shape[0], PackedRow{format, shape[1]}.bytes()};
  return {to_store(name, stored, DType::uint8),
          {.source = source, .shape = shape, .dtype = DType::float32, .grain = shape[1]},
          WeightEntry::Form::packed_rows,
          format};
}

}  // namespace shardlib::detail
