#pragma once

#include <shardlib/checkpoint/format/safetensors_format.hpp>
#include <shardlib/core/json.hpp>
#include <shardlib/core/json_limits.hpp>

#include <string_view>

// In each of these, `file` is the file's quoted path, which only errors use.

namespace shardlib::detail {

/// How many of a file's first bytes `header_length` needs, if the file has so many.
inline constexpr std::size_t sniffed_bytes = 64;

/// Whether a file that starts so is a zip archive, as `torch.save` writes.
bool is_zip(std::string_view start);

/// Refuses, by their first bytes, the things that are often found where weights were expected.
void refuse_lookalike(std::string_view file, std::string_view start);
[[noreturn]] void refuse_header(std::string_view file, std::string_view fault);
[[noreturn]] void refuse_cut_file(std::string_view file, std::uint64_t file_bytes,
                                  HeaderEntry const& tensor);

/// The length of the JSON header, from the file's first bytes.
/// @throws FileError unless the header lies within the file and the format's limit.
std::size_t header_length(std::string_view file, std::string_view start, std::uint64_t file_bytes);

/// Parses a header's JSON, and checks each entry alone.
SafetensorsHeader parse_entries(std::string_view file, std::string_view text);

/// Parses it, and checks the entries against each other and the file.
/// @throws FileError unless the header is sound and the file has just the bytes that it describes.
SafetensorsHeader parse_header(std::string_view file, std::string_view text,
                               std::uint64_t file_bytes);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/safetensors_reader.ipp>
#endif
