#pragma once

#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/format/safetensors_reader.hpp>
#include <shardlib/checkpoint/format/safetensors_writer.hpp>
#include <shardlib/checkpoint/format/shard_file.hpp>

#include <charconv>
#include <map>

namespace shardlib::detail {

inline constexpr char const* offsets_key = "DCP_SHARDING_INFO";

SHARDLIB_BODY std::string shard_file_name(Index rank, Index file, Index files) {
  return concat("shard-", five_digits(rank + 1), "-model-", five_digits(file + 1), "-of-",
                five_digits(files), safetensors_suffix);
}

SHARDLIB_BODY Index rank_of_shard_file(std::string_view name) {
  constexpr std::string_view prefix = "shard-";
  Index number = 0;
  if (name.starts_with(prefix))
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
  return number > 0 ? number - 1 : -1;
}

SHARDLIB_BODY StoredPiece piece_to_store(std::string name, DType dtype, Box const& box) {
  return {to_store(std::move(name), box.sizes, dtype), box};
}

SHARDLIB_BODY SafetensorsHeader shard_header(std::span<StoredPiece const> pieces) {
  SafetensorsHeader header{{}, {{"format", "pt"}, {"DCP_VERSION", "1.0"}}};
  std::vector<std::string> offsets;
  for (StoredPiece const& piece : pieces) {
    header.tensors.push_back(piece);
    header.metadata[checksum_prefix + piece.name].assign(checksums_length(piece.bytes.size()), '0');
    offsets.push_back(concat(json_string(piece.name), ":{\"saved_offsets\":[",
                             join(piece.box.offsets, ","), "]}"));
  }
  header.metadata[offsets_key] = concat('{', join(offsets, ","), '}');
  return header;
}

SHARDLIB_BODY bool is_reserved_key(std::string_view key) {
  return key == "format" || key.starts_with("DCP_") || key.starts_with(checksum_prefix);
}

SHARDLIB_BODY Values notes_in(SafetensorsHeader const& header) {
  Values notes;
  for (auto const& entry : header.metadata) {
    if (!is_reserved_key(entry.first)) notes.insert(entry);
  }
  return notes;
}

SHARDLIB_BODY SafetensorsHeader plain_header(Values const& values) {
  SafetensorsHeader header{{}, {{"format", "pt"}}};
  for (auto const& [name, text] : values) {
    if (is_reserved_key(name)) {
      throw UsageError("safetensors metadata cannot hold a value called ", quote(name),
                       ". Rename it.");
    }
    header.metadata[name] = text;
  }
  return header;
}

/// Each piece's offsets, by its tensor's name. A tensor that has none is whole.
inline std::map<std::string, std::vector<Index>> parse_offsets(std::string_view file,
                                                               std::string_view json) {
  std::string const subject = concat("the ", offsets_key, " of ", file);
  std::map<std::string, std::vector<Index>> offsets;
  walk_json(json, subject, [&](JsonValue const& value) {
    if (value.path.size() != 3 || value.path[1] != "saved_offsets") return;
    require_short_name(subject, value.path[0]);
    auto& list = offsets[value.path[0]];
    if (value.kind != JsonValue::Kind::count || value.count > Shape::max_elements) {
      throw FileError(subject, " has a bad offset for ", quote(value.path[0]),
                      ": it is not a whole number within the limit of 2^59. Save it again.");
    }
    list.push_back(static_cast<Index>(value.count));
  });
  return offsets;
}

SHARDLIB_BODY std::vector<StoredPiece> pieces_in(std::string_view file, SafetensorsHeader header) {
  std::map<std::string, std::vector<Index>> offsets;
  if (header.metadata.contains(offsets_key))
    offsets = parse_offsets(file, header.metadata[offsets_key]);
  std::vector<StoredPiece> pieces;
  pieces.reserve(header.tensors.size());
  for (HeaderEntry& tensor : header.tensors) {
    Box box = Box::whole(stored_as(tensor).shape);
    if (auto const found = offsets.find(tensor.name);
        found != offsets.end() && !tensor.is_too_deep) {
      if (found->second.size() > Shape::max_dimensions)
        refuse_header(file, concat("the offsets of ", quote(tensor.name), " are past the limit of ",
                                   Shape::max_dimensions, " numbers of up to 2^59"));
      box.offsets = Shape{found->second};
    }
    auto sums = header.metadata.extract(checksum_prefix + tensor.name);
    if (box.offsets.ndim() != box.sizes.ndim() ||
        (sums && sums.mapped().size() != checksums_length(tensor.bytes.size()))) {
      refuse_header(file, concat("the offsets or checksums of ", quote(tensor.name),
                                 " do not fit its shape"));
    }
    pieces.push_back({std::move(tensor), box, sums ? std::move(sums.mapped()) : ""});
  }
  return pieces;
}

}  // namespace shardlib::detail
