#pragma once

#include <shardlib/checkpoint/format/safetensors_writer.hpp>
#include <shardlib/core/json.hpp>
#include <shardlib/core/json_limits.hpp>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY HeaderEntry to_store(std::string name, Shape const& shape, DType dtype) {
  Range const bytes{0, static_cast<Index>(bytes_of(shape.numel(), dtype))};
  return {std::move(name), shape, dtype, format_dtype_of(dtype).name, bytes};
}

/// Sorts by name, and refuses the names that the reader would.
inline void require_storable(SafetensorsHeader& header) {
  constexpr std::string_view subject = "the file to be written";
  std::vector<HeaderEntry>& tensors = header.tensors;
  if (auto const* const repeat = sort_and_find_repeat(tensors)) {
    throw UsageError("two tensors would be written as ", quote(repeat->name), ". Rename one.");
  }
  for (HeaderEntry const& tensor : tensors) {
    if (tensor.name == metadata_key) {
      throw UsageError("safetensors reserves the name ", quote(metadata_key), ". Rename it.");
    }
    require_short_name(subject, tensor.name);
  }
  for (auto const& entry : header.metadata) require_short_name(subject, entry.first);
}

inline std::string header_json(SafetensorsHeader const& header) {
  std::vector<std::string> metadata;
  metadata.reserve(header.metadata.size());
  for (auto const& [key, value] : header.metadata) {
    metadata.push_back(concat(json_string(key), ':', json_string(value)));
  }
  std::string json = concat('{', json_string(metadata_key), ":{", join(metadata, ","), '}');
  for (HeaderEntry const& tensor : header.tensors) {
    json += concat(',', json_string(tensor.name), R"(:{"dtype":")", tensor.format_dtype,
                   R"(","shape":[)", join(tensor.shape, ","), R"(],"data_offsets":[)",
                   tensor.bytes.begin, ',', tensor.bytes.end, "]}");
  }
  return json + '}';
}

/// The length, then the JSON, padded so that the data start on a multiple of 8.
inline std::string framed(std::string json) {
  std::uint64_t const length = round_up(json.size(), std::size_t{length_bytes});
  json.resize(length, ' ');
  if (auto const fault = find_passed_limit(json)) {
    throw FileError("the header to be written ", *fault,
                    ". Use fewer tensors, or shorter names and values.");
  }
  json.insert(0, length_bytes, '\0');
  std::memcpy(json.data(), &length, length_bytes);
  return json;
}

SHARDLIB_BODY SafetensorsLayout lay_out(SafetensorsHeader header) {
  std::vector<HeaderEntry>& tensors = header.tensors;
  require_storable(header);
  std::ranges::sort(tensors, {}, [](HeaderEntry const& tensor) {
    return std::pair{-find_format_dtype(tensor.format_dtype)->bits, std::string_view{tensor.name}};
  });
  Index end = 0;
  for (HeaderEntry& tensor : tensors) {
    tensor.bytes = {end, end + tensor.bytes.size()};
    end = tensor.bytes.end;
  }
  std::string prefix = framed(header_json(header));
  Index const start = std::ssize(prefix);
  for (HeaderEntry& tensor : tensors) {
    tensor.bytes = {start + tensor.bytes.begin, start + tensor.bytes.end};
  }
  std::ranges::sort(tensors, {}, &HeaderEntry::name);
  return {std::move(prefix), std::move(tensors), static_cast<std::uint64_t>(start + end)};
}

}  // namespace shardlib::detail
