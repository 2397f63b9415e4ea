#pragma once

#include <shardlib/core/text.hpp>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

// Builds and inspects files without the code under test.

namespace test {

namespace fs = std::filesystem;

inline constexpr char const* weights_file = "model.safetensors";
inline constexpr char const* index_file = "model.safetensors.index.json";

inline fs::path put(fs::path const& path, std::string_view content) {
  fs::create_directories(path.parent_path());
  std::ofstream{path, std::ios::binary} << content;
  return path;
}

inline std::string content_of(fs::path const& path) {
  std::ostringstream content;
  content << std::ifstream{path, std::ios::binary}.rdbuf();
  return content.str();
}

using Snapshot = std::map<std::string, std::string>;

/// Everything under a folder. A folder's content is "/".
inline Snapshot snapshot(fs::path const& folder) {
  Snapshot all;
  for (auto const& entry : fs::recursive_directory_iterator{folder}) {
    all[entry.path().lexically_relative(folder)] = entry.is_directory() ? "/" : content_of(entry);
  }
  return all;
}

template <class T>
std::string raw(std::vector<T> const& values) {
  return {reinterpret_cast<char const*>(values.data()), values.size() * sizeof(T)};
}

inline std::string safetensors(std::string const& header, std::string const& data = {}) {
  return raw<std::uint64_t>({header.size()}) + header + data;
}

inline std::string entry(std::string_view name, std::string_view dtype, std::string_view shape,
                         std::uint64_t begin, std::uint64_t end) {
  return sl::detail::concat('"', name, R"(":{"dtype":")", dtype, R"(","shape":)", shape,
                            R"(,"data_offsets":[)", begin, ',', end, "]}");
}

struct Item {
  std::string name;
  std::string dtype;
  std::string shape;
  std::string data;
};

/// A sound file, with the tensors in the order given.
inline std::string file_with(std::vector<Item> const& items) {
  std::vector<std::string> entries;
  std::string data;
  for (Item const& item : items) {
    entries.push_back(
        entry(item.name, item.dtype, item.shape, data.size(), data.size() + item.data.size()));
    data += item.data;
  }
  return safetensors('{' + sl::detail::join(entries, ",") + '}', data);
}

inline Item scalar(std::string const& name, float value) {
  return {name, "F32", "[]", raw<float>({value})};
}

inline std::string index_with(std::string const& entries) {
  return R"({"metadata": {"total_size": 8}, "weight_map": {)" + entries + "}}";
}

}  // namespace test
