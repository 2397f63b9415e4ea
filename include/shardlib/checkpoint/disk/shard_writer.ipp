#pragma once

#include <shardlib/checkpoint/disk/shard_writer.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/tensor/cast.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY Index ShardWriter::window(DType from, DType stored, std::size_t bytes) {
  auto const chunk = static_cast<Index>(checksum_chunk_bytes / size_of(stored));
  return chunk * static_cast<Index>(std::max<std::size_t>(bytes / bytes_of(chunk, from), 1));
}

SHARDLIB_BODY void ShardWriter::write(std::string const& name, Range range, DType dtype,
                                      void const* values) {
  HeaderEntry const& tensor = *find_by_name(layout_.tensors, name);
  DType const stored = tensor.dtype.value_or(dtype);
  std::string& checksums = header_.metadata.at(checksum_prefix + name);
  for_each_range(range, stored, checksum_chunk_bytes, [&](Range chunk) {
    void const* data = advance(values, chunk.begin - range.begin, dtype);
    std::size_t const bytes = bytes_of(chunk.size(), stored);
    if (stored != dtype) {
      converted_.resize(bytes);
      cast(data, dtype, converted_.data(), stored, chunk.size());
      data = converted_.data();
    }
    std::size_t const number = bytes_of(chunk.begin, stored) / checksum_chunk_bytes;
    checksums.replace(number * checksum_digits, checksum_digits, checksum_of(data, bytes));
    file_.write(offset_of(tensor, chunk.begin, stored), data, bytes);
  });
}

SHARDLIB_BODY void ShardWriter::finish() {
  std::string const prefix = lay_out(header_).prefix;
  file_.write(0, prefix.data(), prefix.size());
  file_.sync();
}

}  // namespace shardlib::detail
