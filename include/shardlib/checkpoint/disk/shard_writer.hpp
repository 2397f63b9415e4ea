#pragma once

#include <shardlib/checkpoint/format/safetensors_writer.hpp>
#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/storage/file.hpp>

#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

/// Writes one file of a checkpoint. The header goes last, when its checksums are known.
class ShardWriter {
 public:
  ShardWriter(Path const& path, std::span<StoredPiece const> pieces)
      : header_{shard_header(pieces)}, layout_{lay_out(header_)}, file_{path} {}

  /// How many elements to pass to `write` at a time, for a buffer of about `bytes`.
  static Index window(DType from, DType stored, std::size_t bytes);

  /// Writes the elements `range` of a box from host memory, converting them from `dtype`.
  /// @pre The range is a `window`, or the end of one.
  void write(std::string const& name, Range range, DType dtype, void const* values);

  /// Writes the header and flushes, after which the file is whole and durable.
  void finish();

 private:
  SafetensorsHeader header_;
  SafetensorsLayout layout_;
  PacedFile file_;
  std::vector<std::byte> converted_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/shard_writer.ipp>
#endif
