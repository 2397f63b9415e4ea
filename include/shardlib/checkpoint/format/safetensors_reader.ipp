#pragma once

#include <shardlib/checkpoint/format/safetensors_reader.hpp>

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

namespace shardlib::detail {

/// NumPy's and PyTorch's limit. A tensor past our own is refused only when it is read.
inline constexpr std::size_t max_format_dimensions = 64;

/// A safetensors file's length may begin with any bytes, but its upper half is zero.
inline bool has_magic(std::string_view start, std::string_view magic) {
  return start.size() >= length_bytes && start.starts_with(magic) &&
         start.substr(4, 4) != std::string(4, '\0');
}

SHARDLIB_BODY bool is_zip(std::string_view start) { return has_magic(start, "PK\3\4"); }

SHARDLIB_BODY void refuse_lookalike(std::string_view file, std::string_view start) {
  if (start.starts_with("version https://git-lfs")) {
    throw FileError(file, " is a Git LFS pointer, not the file itself. Run `git lfs pull` there.");
  }
  if (has_magic(start, "\x80\2")) {
    throw FileError(file,
                    " is a bare pickle, as torch.save wrote before PyTorch 1.6. Open it with ",
                    "torch.load and save it again, or download the model's safetensors files.");
  }
}

SHARDLIB_BODY void refuse_header(std::string_view file, std::string_view fault) {
  throw FileError(file, " is not a valid safetensors file: ", fault,
                  ". Download or save it again.");
}

SHARDLIB_BODY void refuse_cut_file(std::string_view file, std::uint64_t file_bytes,
                                   HeaderEntry const& tensor) {
  throw FileError(file, " is cut short: it has ", file_bytes, " bytes, but ", quote(tensor.name),
                  " ends at byte ", tensor.bytes.end, ". Download or copy it again.");
}

SHARDLIB_BODY std::size_t header_length(std::string_view file, std::string_view start,
                                        std::uint64_t file_bytes) {
  refuse_lookalike(file, start);
  if (file_bytes < length_bytes) refuse_header(file, concat("it has only ", file_bytes, " bytes"));
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), length_bytes);
  if (length > max_header_bytes) {
    refuse_header(file, concat("its header claims ", length, " bytes, past the limit of ",
                               describe_bytes(max_header_bytes)));
  }
  if (length > file_bytes - length_bytes) {
    throw FileError(file, " is cut short: it has ", file_bytes,
                    " bytes, but its header ends at byte ", length_bytes + length,
                    ". Download or copy it again.");
  }
  return length;
}

/// The product of the extents as one dimension. An overflow gives a count just past the limit.
inline Shape flattened(std::span<Index const> extents) {
  Index count = 1;
  for (Index const extent : extents)
    count = extent > 0 && count > Shape::max_elements / extent ? Shape::max_elements + 1
                                                               : count * extent;
  return {count};
}

class HeaderParser {
 public:
  static SafetensorsHeader parse(std::string_view file, std::string_view text) {
    HeaderParser parser{file, static_cast<Index>(length_bytes + text.size())};
    text = text.substr(0, text.find_last_not_of(' ') + 1);  // the format allows any padding
    walk_json(
        text, parser.subject_, [&](JsonValue const& value) { parser.take(value); },
        max_header_bytes);
    parser.finish_entry();
    return std::move(parser.header_);
  }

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

  void take(JsonValue const& value) {
    if (value.path.empty()) {
      if (value.kind != Kind::object) refuse_header(file_, "its header is not a JSON object");
    } else if (value.path[0] == metadata_key) {
      take_metadata(value);
    } else if (value.path.size() == 1) {
      begin_entry(value);
    } else if (value.path[1] == "dtype") {
      take_dtype(value);
    } else if (value.path[1] == "shape") {
      take_list(value, entry_.extents, entry_.has_shape, max_format_dimensions);
    } else if (value.path[1] == "data_offsets") {
      take_list(value, entry_.offsets, entry_.has_offsets, 2);
    }
  }

  void take_metadata(JsonValue const& value) {
    if (value.path.size() == 1 && (value.kind == Kind::object || value.kind == Kind::null)) {
      if (std::exchange(has_metadata_, true)) refuse_header(file_, "it has __metadata__ twice");
      return;
    }
    if (value.path.size() != 2 || value.kind != Kind::string) {
      refuse_header(file_, "its __metadata__ does not map names to strings");
    }
    require_short_name(subject_, value.path[1]);
    header_.metadata[value.path[1]] = value.text;
  }

  void begin_entry(JsonValue const& value) {
    finish_entry();
    require_short_name(subject_, value.path[0]);
    entry_ = {value.path[0]};
    in_entry_ = true;
    if (value.kind != Kind::object) refuse("is not a JSON object");
  }

  void take_dtype(JsonValue const& value) {
    if (entry_.dtype != nullptr) refuse("has its dtype twice");
    entry_.dtype = find_format_dtype(value.text);
    if (entry_.dtype == nullptr) refuse("has the unknown dtype " + quote(value.text.substr(0, 40)));
  }

  void take_list(JsonValue const& value, std::vector<Index>& list, bool& seen, std::size_t limit) {
    std::string const& field = value.path[1];
    if (value.path.size() == 2 && value.kind == Kind::array) {
      if (std::exchange(seen, true)) refuse(concat("has its ", field, " twice"));
      return;
    }
    if (value.path.size() != 3 || value.kind != Kind::count || value.count > max_count) {
      refuse(concat("needs a list of whole numbers, from 0 to under 2^63, as its ", field));
    }
    if (list.size() == limit) {
      refuse(concat("has more than the limit of ", limit, " numbers in its ", field));
    }
    list.push_back(static_cast<Index>(value.count));
  }

  void finish_entry() {
    if (!in_entry_) return;
    if (entry_.dtype == nullptr || !entry_.has_shape || entry_.offsets.size() != 2) {
      refuse("needs a dtype, a shape and two data_offsets");
    }
    bool const is_too_deep = entry_.extents.size() > Shape::max_dimensions;
    Shape const shape = is_too_deep ? flattened(entry_.extents) : Shape{entry_.extents};
    if (!is_within_limits(shape)) {
      refuse(concat("has the shape ", shape, ", which overflows the limit of 2^59 elements"));
    }
    Range const span{entry_.offsets[0], entry_.offsets[1]};
    auto const needed = packed_bytes(shape.numel(), entry_.dtype->bits);
    if (needed != span.size()) {
      refuse(concat("is ", entry_.dtype->name, ' ', shape, ", which takes ",
                    needed ? concat(*needed) : "no whole number of", " bytes, but its offsets ",
                    span, " span ", span.size()));
    }
    header_.tensors.push_back({std::move(entry_.name), shape, entry_.dtype->dtype,
                               entry_.dtype->name, Range{start_ + span.begin, start_ + span.end},
                               is_too_deep});
  }

  [[noreturn]] void refuse(std::string_view fault) const {
    refuse_header(file_, concat(quote(entry_.name), ' ', fault));
  }

  std::string_view file_;
  std::string subject_;
  Index start_;
  SafetensorsHeader header_;
  Entry entry_;
  bool in_entry_ = false;
  bool has_metadata_ = false;
};

SHARDLIB_BODY SafetensorsHeader parse_entries(std::string_view file, std::string_view text) {
  return HeaderParser::parse(file, text);
}

/// Checks that the tensors fill the file from `start` on, each byte once.
inline void require_no_gaps(std::string_view file, std::vector<HeaderEntry>& tensors, Index start,
                            std::uint64_t file_bytes) {
  std::ranges::sort(tensors, {},
                    [](auto const& t) { return std::pair{t.bytes.begin, t.bytes.end}; });
  auto const size = static_cast<Index>(file_bytes);
  Index end = start;
  std::string_view previous;
  for (HeaderEntry const& tensor : tensors) {
    if (tensor.bytes.begin < end) {
      refuse_header(file, concat(quote(tensor.name), " overlaps ", quote(previous), " at byte ",
                                 tensor.bytes.begin));
    }
    if (tensor.bytes.begin > end) {
      refuse_header(file, concat("there is a gap of ", tensor.bytes.begin - end, " bytes before ",
                                 quote(tensor.name)));
    }
    if (tensor.bytes.end > size) refuse_cut_file(file, file_bytes, tensor);
    end = tensor.bytes.end;
    previous = tensor.name;
  }
  if (end != size) refuse_header(file, concat(size - end, " bytes follow its last tensor"));
}

SHARDLIB_BODY SafetensorsHeader parse_header(std::string_view file, std::string_view text,
                                             std::uint64_t file_bytes) {
  SafetensorsHeader header = HeaderParser::parse(file, text);
  require_no_gaps(file, header.tensors, static_cast<Index>(length_bytes + text.size()), file_bytes);
  if (auto const* const repeat = sort_and_find_repeat(header.tensors)) {
    refuse_header(file, concat("it lists ", quote(repeat->name), " twice"));
  }
  return header;
}

}  // namespace shardlib::detail
