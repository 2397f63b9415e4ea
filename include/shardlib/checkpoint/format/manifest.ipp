#pragma once

#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/core/json_limits.hpp>

#include <algorithm>
#include <set>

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

class ManifestParser {
 public:
  explicit ManifestParser(std::string subject) : subject_{std::move(subject)} {}

  std::pair<Manifest, std::string> parse(std::string_view text) {
    require_known_format(text);
    walk_json(text, subject_, [this](JsonValue const& value) { take(value); });
    finish_tensor();
    if (manifest_.ranks == 0) refuse("it names no ranks");
    return {std::move(manifest_), std::move(checksum_)};
  }

  [[noreturn]] void refuse(std::string_view fault) const {
    throw FileError(subject_, " is damaged: ", fault,
                    ". Restore it, or use an earlier checkpoint.");
  }

 private:
  using Kind = JsonValue::Kind;

  /// This check comes first, because a later version may mean something else by all the rest.
  void require_known_format(std::string_view text) const {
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

  void take(JsonValue const& value) {
    if (value.path.empty()) return;
    if (value.path.size() <= 2) finish_tensor();
    if (value.path.size() == 1) return take_member(value);
    if (value.path.size() == 2) return take_entry(value);
    if (tensor_ != nullptr) return take_field(*tensor_, value);
    take_field(*file_, value);
  }

  void take_member(JsonValue const& value) {
    std::string_view const key = value.path[0];
    bool const is_known = value.kind == Kind::object
                              ? is_one_of(key, {"values", "files", "tensors"})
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

  void take_entry(JsonValue const& value) {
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

  template <class Map>
  typename Map::mapped_type& new_entry(Map& entries, JsonValue const& value) const {
    std::size_t const before = entries.size();
    auto& entry = entries.try_emplace(entries.end(), value.path[1])->second;  // they come sorted
    if (entries.size() == before) refuse_repeat(value);
    return entry;
  }

  void take_field(Manifest::FileEntry& file, JsonValue const& value) const {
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

  void take_field(Manifest::TensorEntry& entry, JsonValue const& value) {
    std::string_view const field = value.path[2];
    if (is_one_of(field, {"shape", "ranks", "bands"})) {
      if ((value.path.size() == 3) != (value.kind == Kind::array)) refuse_member(value);
      if (value.kind == Kind::array) return;
      auto& list = field == "shape" ? shape_ : field == "ranks" ? ranks_ : bands_;
      if (list.size() == Shape::max_dimensions) {
        refuse(concat(quote(entry.tensor.name), " has more than the limit of ",
                      Shape::max_dimensions, " numbers in its ", field));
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

  void finish_tensor() {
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

  static bool is_one_of(std::string_view key, std::initializer_list<std::string_view> keys) {
    return std::ranges::find(keys, key) != keys.end();
  }

  [[nodiscard]] Index count(JsonValue const& value) const {
    if (value.kind != Kind::count || value.count > Shape::max_elements) {
      refuse(concat(describe(value), " is not a whole number within the limit of 2^59"));
    }
    return static_cast<Index>(value.count);
  }

  static std::string describe(JsonValue const& value) {
    return "its member " + quote(join(value.path, "/").substr(0, 200));
  }

  [[noreturn]] void refuse_member(JsonValue const& value) const {
    refuse(describe(value) + " is not one of the format's");
  }

  [[noreturn]] void refuse_repeat(JsonValue const& value) const {
    refuse(describe(value) + " is there twice");
  }

  std::string subject_;
  Manifest manifest_;
  std::string checksum_;
  std::set<std::string> members_;
  std::size_t entries_ = 0;
  /// The entry that is being read, and a tensor's lists so far.
  Manifest::FileEntry* file_ = nullptr;
  Manifest::TensorEntry* tensor_ = nullptr;
  std::vector<Index> shape_, ranks_, bands_;
};

SHARDLIB_BODY std::pair<Manifest, std::string> parse_unverified_manifest(
    std::string_view text, std::string const& subject) {
  return ManifestParser{subject}.parse(text);
}

SHARDLIB_BODY Manifest parse_manifest(std::string_view text, std::string const& subject) {
  ManifestParser parser{subject};
  auto [manifest, checksum] = parser.parse(text);
  if (checksum_of(canonical_text(manifest)) != checksum)
    parser.refuse("its checksum does not match");
  return std::move(manifest);
}

}  // namespace shardlib::detail
