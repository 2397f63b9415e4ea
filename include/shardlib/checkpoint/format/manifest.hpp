#pragma once

#include <shardlib/checkpoint/format/layout_rule.hpp>
#include <shardlib/checkpoint/format/safetensors_format.hpp>
#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/core/json.hpp>

#include <map>
#include <optional>
#include <set>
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

class ManifestParser {
 public:
  struct Members {
    Manifest manifest;
    std::string checksum;
  };

  /// @throws FileError that starts with `subject`.
  static Manifest parse(std::string_view text, std::string const& subject);

  /// The same, but it does not compare the checksum.
  static Members parse_members(std::string_view text, std::string const& subject);

 private:
  using Kind = JsonValue::Kind;

  explicit ManifestParser(std::string subject) : subject_{std::move(subject)} {}

  /// This check comes first, because a later version may mean something else by all the rest.
  void require_known_format(std::string_view text) const;
  void take(JsonValue const& value);
  void take_member(JsonValue const& value);
  void take_entry(JsonValue const& value);

  template <class Map>
  typename Map::mapped_type& new_entry(Map& entries, JsonValue const& value) const {
    std::size_t const before = entries.size();
    auto& entry = entries.try_emplace(entries.end(), value.path[1])->second;  // they come sorted
    if (entries.size() == before) refuse_repeat(value);
    return entry;
  }

  void take_field(Manifest::FileEntry& file, JsonValue const& value) const;
  void take_field(Manifest::TensorEntry& entry, JsonValue const& value);
  void finish_tensor();
  static bool is_one_of(std::string_view key, std::initializer_list<std::string_view> keys);
  [[nodiscard]] Index count(JsonValue const& value) const;

  static std::string describe(JsonValue const& value) {
    return "its member " + quote(join(value.path, "/").substr(0, 200));
  }

  [[noreturn]] void refuse_member(JsonValue const& value) const {
    refuse(describe(value) + " is not one of the format's");
  }

  [[noreturn]] void refuse_repeat(JsonValue const& value) const {
    refuse(describe(value) + " is there twice");
  }

  [[noreturn]] void refuse(std::string_view fault) const;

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

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/manifest.ipp>
#endif
