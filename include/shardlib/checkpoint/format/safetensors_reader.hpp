#pragma once

#include <shardlib/checkpoint/format/safetensors_format.hpp>
#include <shardlib/core/json.hpp>
#include <shardlib/core/json_limits.hpp>

#include <limits>
#include <string>
#include <string_view>
#include <vector>

// In each of these, `file` is the file's quoted path, which only errors use.

namespace shardlib::detail {

/// How many of a file's first bytes `header_length` needs, if the file has so many.
inline constexpr std::size_t sniffed_bytes = 64;

/// Refuses, by their first bytes, the things that are often found where weights were expected.
void refuse_lookalike(std::string_view file, std::string_view start);
[[noreturn]] void refuse_header(std::string_view file, std::string_view fault);
[[noreturn]] void refuse_cut_file(std::string_view file, std::uint64_t file_bytes,
                                  HeaderEntry const& tensor);

/// The length of the JSON header, from the file's first bytes.
/// @throws FileError unless the header lies within the file and the format's limit.
std::size_t header_length(std::string_view file, std::string_view start, std::uint64_t file_bytes);

/// Builds a header from its JSON values, and checks each tensor alone.
class HeaderParser {
 public:
  static SafetensorsHeader parse(std::string_view file, std::string_view text);

 private:
  using Kind = JsonValue::Kind;
  /// The largest offset. It leaves room to add the header's length without an overflow.
  static constexpr std::uint64_t max_count =
      std::numeric_limits<Index>::max() - 2 * max_header_bytes;

  struct Entry {
    std::string name;
    FormatDType const* dtype = nullptr;
    std::vector<Index> extents{};
    std::vector<Index> offsets{};
    bool has_shape = false;
    bool has_offsets = false;
  };

  HeaderParser(std::string_view file, Index data_start)
      : file_{file}, subject_{concat("the header of ", file)}, start_{data_start} {}

  void take(JsonValue const& value);
  void take_metadata(JsonValue const& value);
  void begin_entry(JsonValue const& value);
  void take_dtype(JsonValue const& value);
  void take_list(JsonValue const& value, std::vector<Index>& list, bool& seen, std::size_t limit);
  void finish_entry();
  [[noreturn]] void refuse(std::string_view fault) const;

  std::string_view file_;
  std::string subject_;
  Index start_;
  SafetensorsHeader header_;
  Entry entry_;
  bool in_entry_ = false;
  bool has_metadata_ = false;
};

/// @throws FileError unless the header is sound and the file has just the bytes that it describes.
SafetensorsHeader parse_header(std::string_view file, std::string_view text,
                               std::uint64_t file_bytes);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/safetensors_reader.ipp>
#endif
