#pragma once

#include <shardlib/checkpoint/format/cast.hpp>
#include <shardlib/checkpoint/format/tensor_in_file.hpp>

#include <vector>

namespace shardlib::detail {

SHARDLIB_BODY std::string describe(TensorInFile const& tensor, File const& file) {
  return concat(quote(tensor.name), " in ", quote_path(file.path()));
}

SHARDLIB_BODY void refuse_cut_file(File const& file, TensorInFile const& tensor) {
  throw FileError(quote_path(file.path()), " is cut short: it has ", file.size(), " bytes, but ",
                  quote(tensor.name), " ends at byte ", tensor.bytes.end,
                  ". Download or copy it again.");
}

SHARDLIB_BODY void write_elements(File const& file, TensorInFile const& tensor, Range range,
                                  DType dtype, void const* values, std::size_t staging_bytes) {
  DType const stored = tensor.dtype.value_or(dtype);
  std::vector<std::byte> staging;
  for_each_range(range, stored, staging_bytes, [&](Range piece) {
    void const* const in = advance(values, piece.begin - range.begin, dtype);
    std::size_t const bytes = bytes_of(piece.size(), stored);
    if (stored != dtype) {
      staging.resize(bytes);
      cast(in, dtype, staging.data(), stored, piece.size());
    }
    file.write(offset_of(tensor, piece.begin, stored), stored == dtype ? in : staging.data(),
               bytes);
  });
}

}  // namespace shardlib::detail
