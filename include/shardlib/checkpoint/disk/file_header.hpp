#pragma once

#include <shardlib/checkpoint/format/shard_file.hpp>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace shardlib::detail {

/// A stored entry of a zip archive. PyTorch writes one for each storage, which tensors may share.
struct ZipEntry {
  /// Where its contents lie, counted from the start of the file.
  Range bytes{};
  /// It is zero if PyTorch was told to compute none.
  std::uint32_t crc = 0;
};

/// What a file holds, in any format.
struct FileHeader {
  std::string checksum{};
  Index file_bytes = 0;
  /// The file's pieces, sorted by name.
  std::vector<StoredPiece> pieces{};
  /// Its plain values, or its metadata without the keys that describe the file itself.
  Values notes{};
  /// What each object is that is neither a tensor nor a plain value, by its name.
  Values passed_over{};
  /// The names of those among them that have tensors inside.
  std::vector<std::string> unread{};
  /// The storages that the pieces of a PyTorch file lie in, by their first bytes.
  std::map<Index, ZipEntry> storages{};
};

}  // namespace shardlib::detail
