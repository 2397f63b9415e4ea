#pragma once

#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/layout_rule.hpp>
#include <shardlib/checkpoint/format/model_folder.hpp>
#include <shardlib/checkpoint/format/stored_tensor.hpp>

#include <map>
#include <string>
#include <vector>

// manifest.json, which makes a folder a checkpoint. docs/checkpoint_format.md specifies it.

namespace shardlib::detail {

inline constexpr std::string_view manifest_name = "manifest.json";
inline constexpr std::string_view format_name = "shardlib checkpoint";
inline constexpr std::uint64_t format_version = 1;

/// Side files are held in memory.
inline constexpr std::uint64_t max_side_file_bytes = std::uint64_t{256} << 20;

[[noreturn]] inline void refuse_large_side_file(std::string_view name, std::uint64_t bytes) {
  throw FileError("the side file ", quote(name), " has ", bytes, " bytes, past the limit of ",
                  describe_bytes(max_side_file_bytes), ". Store it as a tensor, or elsewhere.");
}

struct Manifest {
  struct FileEntry {
    /// Empty for a side file.
    std::optional<Index> rank{};
    Index bytes = 0;
    /// Of the header, which holds the tensors' checksums, or of all of a side file.
    std::string checksum{};
  };

  struct TensorEntry {
    StoredTensor tensor{};
    LayoutRule layout{};
  };

  Index ranks = 0;
  std::map<std::string, FileEntry> files{};
  std::map<std::string, TensorEntry> tensors{};
  Values values{};
};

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

/// The one spelling of a manifest, up to its checksum, which is taken over this text. A manifest
/// that an editor has laid out anew therefore still passes.
inline std::string canonical_text(Manifest const& manifest) {
  std::string json =
      concat("{\n \"format\": \"", format_name, "\",\n \"version\": ", format_version,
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

inline std::string manifest_json(Manifest const& manifest) {
  std::string const text = canonical_text(manifest);
  return concat(text, R"( "checksum": ")", checksum_of(text), "\"\n}\n");
}

class ManifestParser {
 public:
  /// @throws FileError that starts with `subject`.
  static Manifest parse(std::string_view text, std::string const& subject) {
    ManifestParser parser{subject};
    parser.require_known_format(text);
    walk_json(text, subject, [&](JsonValue const& value) { parser.take(value); });
    parser.finish();
    return std::move(parser.manifest_);
  }

 private:
  using Kind = JsonValue::Kind;

  struct Lists {
    std::vector<Index> shape, ranks, bands;
  };

  explicit ManifestParser(std::string subject) : subject_{std::move(subject)} {}

  /// Comes first, because a later version may mean something else by all the rest.
  void require_known_format(std::string_view text) const {
    bool is_ours = false;
    std::uint64_t version = 0;
    walk_json(text, subject_, [&](JsonValue const& value) {
      if (value.path.size() != 1) return;
      if (value.path[0] == "format") is_ours = value.text == format_name;
      if (value.path[0] == "version") version = value.count;
    });
    if (!is_ours || version == 0) refuse("it lacks shardlib's \"format\" and \"version\"");
    if (version <= format_version) return;
    throw FileError(subject_, " has the format version ", version,
                    ", but this shardlib reads up to ", "version ", format_version,
                    ". Use a newer shardlib.");
  }

  void take(JsonValue const& value) {
    auto const& path = value.path;
    if (path.empty()) return;
    if (path.size() == 2) require_entry_within_limits(subject_, path[1], entries_[path[0]]++);
    if (path.size() == 1 && path[0] == "ranks") {
      manifest_.ranks = count(value);
    } else if (path.size() == 1 && path[0] == "checksum") {
      checksum_ = value.text;
    } else if (path.size() == 2 && path[0] == "values" && value.kind == Kind::string) {
      manifest_.values[path[1]] = value.text;
    } else if (path.size() == 3 && path[0] == "files") {
      take_field(manifest_.files[path[1]], value);
    } else if (path.size() >= 3 && path[0] == "tensors") {
      take_field(manifest_.tensors[path[1]], lists_[path[1]], value);
    } else if (path.size() > 2 ||
               !is_one_of(path[0], {"format", "version", "values", "files", "tensors"})) {
      refuse_member(value);
    }
  }

  void take_field(Manifest::FileEntry& file, JsonValue const& value) const {
    std::string const& field = value.path[2];
    if (!is_one_of(field, {"rank", "bytes", "checksum"})) refuse_member(value);
    if (field == "rank") file.rank = count(value);
    if (field == "bytes") file.bytes = count(value);
    if (field == "checksum") file.checksum = value.text;
  }

  void take_field(Manifest::TensorEntry& entry, Lists& lists, JsonValue const& value) const {
    std::string const& field = value.path[2];
    if (is_one_of(field, {"shape", "ranks", "bands"})) {
      if (value.path.size() == 3 && value.kind == Kind::array) return;
      auto& list = field == "shape" ? lists.shape : field == "ranks" ? lists.ranks : lists.bands;
      if (list.size() == Shape::max_dimensions) refuse_member(value);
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

  void finish() {
    for (auto& [name, entry] : manifest_.tensors) finish(name, entry, lists_[name]);
    for (auto const& [name, file] : manifest_.files) {
      if (!is_plain_name(name))
        refuse(concat("it names the file ", quote(name), ", which is not in its folder"));
    }
    if (checksum_of(canonical_text(manifest_)) != checksum_) refuse("its checksum does not match");
    if (manifest_.ranks == 0) refuse("it names no ranks");
  }

  void finish(std::string const& name, Manifest::TensorEntry& entry, Lists& lists) const {
    auto& [tensor, rule] = entry;
    tensor.name = name;
    tensor.shape = tensor.format_shape = Shape{lists.shape};
    if (lists.bands.empty()) lists.bands = {0, 0};
    bool is_sound = lists.ranks.size() == 2 && lists.bands.size() == 2 &&
                    lists.ranks[0] <= lists.ranks[1] && rule.dim < tensor.shape.ndim() &&
                    !tensor.format_dtype.empty() && (!tensor.per_rank || tensor.shape.ndim() > 0);
    try {
      static_cast<void>(tensor.shape.numel());
    } catch (ShapeError const&) {
      is_sound = false;
    }
    if (!is_sound) refuse(concat("its entry for ", quote(name), " is not sound"));
    rule = {{lists.ranks[0], lists.ranks[1]}, rule.dim, lists.bands[0], lists.bands[1]};
  }

  static bool is_one_of(std::string_view key, std::initializer_list<std::string_view> keys) {
    return std::ranges::find(keys, key) != keys.end();
  }

  [[nodiscard]] Index count(JsonValue const& value) const {
    if (value.kind != Kind::count || value.count > Shape::max_elements) refuse_member(value);
    return static_cast<Index>(value.count);
  }

  [[noreturn]] void refuse_member(JsonValue const& value) const {
    refuse(concat("its member ", quote(join(value.path, "/").substr(0, 200)),
                  " is not one of the format's"));
  }

  [[noreturn]] void refuse(std::string_view fault) const {
    throw FileError(subject_, " is damaged: ", fault,
                    ". Restore it, or use an earlier checkpoint.");
  }

  std::string subject_;
  Manifest manifest_;
  std::map<std::string, Lists> lists_;
  std::map<std::string, std::size_t> entries_;
  std::string checksum_;
};

inline Manifest read_manifest(Path const& folder) {
  Path const path = folder / manifest_name;
  std::string const subject = "the manifest " + quote_path(path);
  return ManifestParser::parse(read_json_text(File::open(path), subject), subject);
}

/// Whether the folder has a manifest that calls itself ours, even if it is damaged or too new.
inline bool is_checkpoint(Path const& folder) {
  bool is_ours = false;
  if (!is_present(folder / manifest_name)) return false;
  ignoring_errors([&] {
    walk_json(
        read_json_text(File::open(folder / manifest_name), ""), "", [&](JsonValue const& value) {
          is_ours |=
              value.path.size() == 1 && value.path[0] == "format" && value.text == format_name;
        });
  });
  return is_ours;
}

}  // namespace shardlib::detail
