#pragma once

#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/core/json_limits.hpp>

#include <algorithm>

namespace shardlib::detail {

inline constexpr std::string_view format_name = "shardlib checkpoint";

inline constexpr Index max_checkpoint_ranks = Index{1} << 20;

/// Side files are held in memory.
inline constexpr std::uint64_t max_side_file_bytes = std::uint64_t{256} << 20;

SHARDLIB_BODY void require_side_files_fit(std::string_view name, std::uint64_t bytes) {
  if (bytes <= max_side_file_bytes) return;
  throw FileError("with ", quote(name), " the side files have ", bytes,
                  " bytes, past the limit of ", describe_bytes(max_side_file_bytes),
                  ". Store it as a tensor, or elsewhere.");
}

inline std::string json_of(Manifest::FileEntry const& file) {
  return concat('{', file.rank ? concat("\"rank\": ", *file.rank, ", ") : "",
                "\"bytes\": ", file.bytes, ", \"checksum\": ", json_string(file.checksum), '}');
}

inline std::string json_of(Manifest::TensorEntry const& entry) {
  auto const& [tensor, rule] = entry;
  std::string json = concat(R"({"dtype": ")", tensor.format_dtype, R"(", "shape": )", tensor.shape,
                            ", \"ranks\": [", rule.ranks.begin, ", ", rule.ranks.end, ']');
  if (rule.step != 0) json += concat(", \"bands\": [", rule.first, ", ", rule.step, ']');
  if (rule.dim != LayoutRule::flat) json += concat(", \"dim\": ", rule.dim);
  return json + (tensor.per_rank ? ", \"scope\": \"rank\"}" : "}");
}

inline std::string json_of(std::string const& value) { return json_string(value); }

SHARDLIB_BODY std::string canonical_text(Manifest const& manifest) {
  std::string json =
      concat("{\n \"format\": \"", format_name, "\",\n \"version\": ", manifest.version,
             ",\n \"ranks\": ", manifest.ranks, ",\n");
  auto const add = [&](std::string_view key, auto const& members) {
    json += concat(" \"", key, "\": {");
    std::string_view gap = "\n  ";
    for (auto const& [name, member] : members) {
      json += concat(std::exchange(gap, ",\n  "), json_string(name), ": ", json_of(member));
    }
    json += "\n },\n";
  };
  add("values", manifest.values);
  add("files", manifest.files);
  add("tensors", manifest.tensors);
  return json;
}

SHARDLIB_BODY std::string manifest_json(Manifest const& manifest) {
  std::string const text = canonical_text(manifest);
  return concat(text, R"( "checksum": ")", checksum_of(text), "\"\n}\n");
}

SHARDLIB_BODY std::optional<std::uint64_t> claimed_version(std::string_view text) {
  constexpr std::size_t most_bytes = std::size_t{64} << 10;
  bool is_ours = false;
  std::uint64_t version = 0;
  ignoring_errors([&] {
    std::string const top = top_level_of(text, most_bytes);
    walk_json(top.substr(0, top.find('\0')), "", [&](JsonValue const& value) {
      if (value.path.size() != 1) return;
      if (value.path[0] == "format") is_ours = value.text == format_name;
      if (value.path[0] == "version") version = value.count;
    });
  });
  return is_ours ? std::optional{version} : std::nullopt;
}

SHARDLIB_BODY Manifest ManifestParser::parse(std::string_view text, std::string const& subject) {
  Members members = parse_members(text, subject);
  if (checksum_of(canonical_text(members.manifest)) != members.checksum) {
    ManifestParser{subject}.refuse("its checksum does not match");
  }
  return std::move(members.manifest);
}

SHARDLIB_BODY ManifestParser::Members ManifestParser::parse_members(std::string_view text,
                                                                    std::string const& subject) {
  ManifestParser parser{subject};
  parser.require_known_format(text);
  walk_json(text, subject, [&](JsonValue const& value) { parser.take(value); });
  parser.finish_tensor();
  if (parser.manifest_.ranks == 0) parser.refuse("it names no ranks");
  return {std::move(parser.manifest_), std::move(parser.checksum_)};
}

SHARDLIB_BODY void ManifestParser::require_known_format(std::string_view text) const {
  std::uint64_t const version = claimed_version(text).value_or(0);
  if (version == 0) {
    walk_json(text, subject_, [](JsonValue const&) {});  // bad syntax is the better explanation
    refuse("it lacks shardlib's \"format\" and \"version\"");
  }
  if (version <= format_version) return;
  throw FileError(subject_, " has the format version ", version,
                  ", but this shardlib reads up to version ", format_version,
                  ". Use a newer shardlib.");
}

SHARDLIB_BODY void ManifestParser::take(JsonValue const& value) {
  if (value.path.empty()) return;
  if (value.path.size() <= 2) finish_tensor();
  if (value.path.size() == 1) return take_member(value);
  if (value.path.size() == 2) return take_entry(value);
  if (tensor_ != nullptr) return take_field(*tensor_, value);
  take_field(*file_, value);
}

SHARDLIB_BODY void ManifestParser::take_member(JsonValue const& value) {
  std::string_view const key = value.path[0];
  bool const is_known = value.kind == Kind::object ? is_one_of(key, {"values", "files", "tensors"})
                        : value.kind == Kind::string
                            ? is_one_of(key, {"format", "checksum"})
                            : value.kind == Kind::count && is_one_of(key, {"version", "ranks"});
  if (!is_known) refuse_member(value);
  if (!members_.emplace(key).second) refuse_repeat(value);
  if (key == "version") manifest_.version = value.count;
  if (key == "ranks") manifest_.ranks = count(value);
  if (manifest_.ranks > max_checkpoint_ranks) refuse("it has more than the limit of 2^20 ranks");
  if (key == "checksum") checksum_ = value.text;
}

SHARDLIB_BODY void ManifestParser::take_entry(JsonValue const& value) {
  std::string_view const section = value.path[0];
  std::string const& name = value.path[1];
  require_short_name(subject_, name);
  if (value.kind != (section == "values" ? Kind::string : Kind::object)) refuse_member(value);
  if (++entries_ > max_entries)
    refuse(concat("it has more than the limit of ", max_entries, " values, files and tensors"));
  if (value.text.size() > max_value_bytes)
    refuse(concat(describe(value), " is past the limit of ", describe_bytes(max_value_bytes)));
  if (section == "values") {
    new_entry(manifest_.values, value) = value.text;
  } else if (section == "tensors") {
    tensor_ = &new_entry(manifest_.tensors, value);
    tensor_->tensor.name = name;
  } else if (is_plain_name(name)) {
    file_ = &new_entry(manifest_.files, value);
  } else {
    refuse(concat("it names the file ", quote(name), ", which is not in its folder"));
  }
}

SHARDLIB_BODY void ManifestParser::take_field(Manifest::FileEntry& file,
                                              JsonValue const& value) const {
  std::string_view const field = value.path[2];
  if (field == "rank") {
    file.rank = count(value);
  } else if (field == "bytes") {
    file.bytes = count(value);
  } else if (field == "checksum" && value.kind == Kind::string) {
    file.checksum = value.text;
  } else {
    refuse_member(value);
  }
}

SHARDLIB_BODY void ManifestParser::take_field(Manifest::TensorEntry& entry,
                                              JsonValue const& value) {
  std::string_view const field = value.path[2];
  if (is_one_of(field, {"shape", "ranks", "bands"})) {
    if ((value.path.size() == 3) != (value.kind == Kind::array)) refuse_member(value);
    if (value.kind == Kind::array) return;
    auto& list = field == "shape" ? shape_ : field == "ranks" ? ranks_ : bands_;
    if (list.size() == Shape::max_dimensions) {
      refuse(concat(quote(entry.tensor.name), " has more than the limit of ", Shape::max_dimensions,
                    " numbers in its ", field));
    }
    list.push_back(count(value));
  } else if (field == "dim") {
    entry.layout.dim = count(value);
  } else if (field == "scope" && value.text == "rank") {
    entry.tensor.per_rank = true;
  } else if (auto const* const row = find_format_dtype(value.text);
             field == "dtype" && row && row->dtype) {
    entry.tensor.dtype = *row->dtype;
    entry.tensor.format_dtype = row->name;
  } else {
    refuse_member(value);
  }
}

SHARDLIB_BODY void ManifestParser::finish_tensor() {
  if (tensor_ == nullptr) return;
  auto& [tensor, rule] = *std::exchange(tensor_, nullptr);
  tensor.shape = tensor.format_shape = Shape{shape_};
  if (!is_within_limits(tensor.shape)) {
    refuse(concat(quote(tensor.name), " has the shape ", tensor.shape,
                  ", which overflows the limit of 2^59 elements"));
  }
  if (bands_.empty()) bands_ = {0, 0};
  bool const is_sound = ranks_.size() == 2 && bands_.size() == 2 && ranks_[0] <= ranks_[1] &&
                        rule.dim < tensor.shape.ndim() && !tensor.format_dtype.empty() &&
                        (!tensor.per_rank || tensor.shape.ndim() > 0);
  if (!is_sound) refuse(concat("its entry for ", quote(tensor.name), " is not sound"));
  rule = {{ranks_[0], ranks_[1]}, rule.dim, bands_[0], bands_[1]};
  for (auto* const list : {&shape_, &ranks_, &bands_}) list->clear();
}

SHARDLIB_BODY bool ManifestParser::is_one_of(std::string_view key,
                                             std::initializer_list<std::string_view> keys) {
  return std::ranges::find(keys, key) != keys.end();
}

SHARDLIB_BODY Index ManifestParser::count(JsonValue const& value) const {
  if (value.kind != Kind::count || value.count > Shape::max_elements) {
    refuse(concat(describe(value), " is not a whole number within the limit of 2^59"));
  }
  return static_cast<Index>(value.count);
}

SHARDLIB_BODY void ManifestParser::refuse(std::string_view fault) const {
  throw FileError(subject_, " is damaged: ", fault, ". Restore it, or use an earlier checkpoint.");
}

}  // namespace shardlib::detail
