#pragma once

#include <shardlib/checkpoint/disk/checkpoint_folder.hpp>
#include <shardlib/checkpoint/disk/model_folder.hpp>

namespace shardlib::detail {

SHARDLIB_BODY Manifest read_manifest(Path const& folder) {
  Path const path = folder / manifest_name;
  std::string const subject = "the manifest " + quote_path(path);
  return parse_manifest(read_json_text(File::open(path), subject), subject);
}

SHARDLIB_BODY bool is_checkpoint(Path const& folder) {
  bool is_ours = false;
  if (!is_present(folder / manifest_name)) return false;
  ignoring_errors([&] {
    File const file = File::open(folder / manifest_name);
    std::size_t const bytes = std::min<std::uint64_t>(file.size(), max_json_bytes);
    is_ours = claimed_version(file.read_text(0, bytes)).has_value();
  });
  return is_ours;
}

SHARDLIB_BODY void require_only_checkpoint(Path const& path) {
  std::error_code ignored;
  bool const is_folder = std::filesystem::is_directory(path, ignored);
  std::vector<std::string> names = is_folder ? list_folder(path) : std::vector<std::string>{};
  std::erase_if(names,
                [](auto const& name) { return name == ".DS_Store" || name.starts_with("._"); });
  if (is_folder && names.empty()) return;
  if (!is_checkpoint(path)) {
    throw FileError(quote_path(path),
                    " exists and is not a checkpoint, so a save will not replace ",
                    "it. Use another path, or move it away.");
  }
  Manifest manifest;
  try {
    manifest = read_manifest(path);
  } catch (FileError const& error) {
    throw FileError("a save will not replace ", quote_path(path), ", because ", error.message(),
                    " Or move the folder away.");
  }
  for (std::string const& name : names) {
    if (name == manifest_name || manifest.files.contains(name)) continue;
    throw FileError(quote_path(path / name),
                    " is not part of the checkpoint there, and a save would ",
                    "delete it. Use another path, or move it away.");
  }
}

}  // namespace shardlib::detail
