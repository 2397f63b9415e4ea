#pragma once

#include <shardlib/checkpoint/format/safetensors_format.hpp>
#include <shardlib/core/json.hpp>
#include <shardlib/core/json_limits.hpp>

#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace shardlib::detail {

/// Names the things that are often found where weights were expected, by their first bytes.
void refuse_lookalike(File const& file, std::string_view start);
[[noreturn]] void refuse_header(File const& file, std::string_view fault);
std::string read_header_text(File const& file);

/// Builds a header from its JSON values, and checks each tensor alone.
class HeaderParser {
 public:
  static SafetensorsHeader parse(File const& file, std::string_view text);

 private:
  using Kind = JsonValue::Kind;
  /// Leaves room to add the header's length.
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

  HeaderParser(File const& file, Index data_start)
      : file_{&file}, subject_{"the header of " + quote_path(file.path())}, start_{data_start} {}

  void take(JsonValue const& value);
  void take_metadata(JsonValue const& value);
  void begin_entry(JsonValue const& value);
  void take_dtype(JsonValue const& value);
  void take_list(JsonValue const& value, std::vector<Index>& list, bool& seen, std::size_t limit);
  void finish_entry();
  [[noreturn]] void refuse(std::string_view fault) const;

  File const* file_;
  std::string subject_;
  Index start_;
  SafetensorsHeader header_;
  Entry entry_;
  bool in_entry_ = false;
  bool has_metadata_ = false;
};

/// Checks that the tensors fill the file from `start` on, each byte once.
void require_tiling(File const& file, std::vector<TensorInFile>& tensors, Index start);

/// @throws FileError unless the header is sound and the file has just the bytes that it describes.
SafetensorsHeader parse_header(File const& file, std::string_view text);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/safetensors_reader.ipp>
#endif
