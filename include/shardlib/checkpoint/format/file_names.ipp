#pragma once

#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/core/error.hpp>
#include <shardlib/core/json.hpp>

#include <algorithm>
#include <set>

namespace shardlib::detail {

SHARDLIB_BODY bool stays_inside(std::string_view relative) {
  return !relative.empty() && !relative.starts_with('/') &&
         relative.find('\0') == std::string_view::npos &&
         concat('/', relative, '/').find("/../") == std::string::npos;
}

SHARDLIB_BODY bool is_plain_name(std::string const& name) {
  return stays_inside(name) && name != "." && name.find('/') == std::string::npos;
}

SHARDLIB_BODY std::string five_digits(Index number) {
  std::string const digits = concat(number);
  return std::string(5 - std::min<std::size_t>(digits.size(), 5), '0') + digits;
}

SHARDLIB_BODY std::string weight_file_name(Index file, Index files) {
  if (files == 1) return std::string{weights_name};
  return concat("model-", five_digits(file + 1), "-of-", five_digits(files), safetensors_suffix);
}

SHARDLIB_BODY std::string index_json(WeightIndex const& index, std::uint64_t total_bytes) {
  std::map<std::string_view, std::string_view> by_tensor;
  for (auto const& [file, names] : index) {
    for (std::string const& name : names) by_tensor[name] = file;
  }
  std::vector<std::string> lines;
  for (auto const& [name, file] : by_tensor)
    lines.push_back(concat("    ", json_string(name), ": ", json_string(file)));
  return concat("{\n  \"metadata\": {\n    \"total_size\": ", total_bytes,
                "\n  },\n  \"weight_map\": {\n", join(lines, ",\n"), "\n  }\n}\n");
}

SHARDLIB_BODY WeightIndex parse_index(std::string_view text, std::string const& subject) {
  WeightIndex index;
  std::set<std::string> seen;
  walk_json(text, subject, [&](JsonValue const& value) {
    if (value.path.empty() || value.path[0] != "weight_map") return;
    if (value.path.size() == 1 && (value.kind != JsonValue::Kind::object || !index.empty())) {
      throw FileError(subject, " needs one \"weight_map\" of tensors to files. Download it again.");
    }
    if (value.path.size() != 2) return;
    std::string const& name = value.path[1];
    require_short_name(subject, name);
    require_short_name(subject, value.text);
    if (!stays_inside(value.text)) {
      throw FileError(subject, " puts ", quote(name), " in ",
                      value.text.empty() ? "no file" : quote(value.text),
                      ". Use a relative path that stays inside the folder, with no '..'.");
    }
    if (!seen.insert(name).second) {
      throw FileError(subject, " lists ", quote(name), " twice. Remove one of the entries.");
    }
    index[std::string{value.text}].push_back(name);
  });
  if (index.empty()) {
    throw FileError(subject, " has no \"weight_map\" of tensors to files. Download it again.");
  }
  return index;
}

}  // namespace shardlib::detail
