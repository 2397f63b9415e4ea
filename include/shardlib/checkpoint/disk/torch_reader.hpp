#pragma once

#include <shardlib/checkpoint/disk/file_header.hpp>
#include <shardlib/storage/file.hpp>

#include <map>
#include <string>
#include <vector>

// All that the core knows of PyTorch's own formats. Their code lies in checkpoint/torch/, which
// only implementation/torch_files.cpp includes, so a program that leaves that file out needs no zip
// library. The linker joins the two, and no definition depends on whether it will.

namespace shardlib::detail {

/// What the metadata of a `torch.distributed.checkpoint` folder says.
struct DistributedCheckpoint {
  std::string checksum;
  /// They are sorted by name.
  std::vector<StoredTensor> tensors{};
  /// Each file by its path in the folder. A chunk's `bytes` are those of its archive, until
  /// `open_chunk` has looked inside.
  std::map<std::string, FileHeader> files{};
};

struct TorchReader {
  /// Reads the directory and the pickle of a file from `torch.save`.
  FileHeader (*read_file)(File const& file);
  DistributedCheckpoint (*read_distributed)(Path const& folder);
  /// Gives a chunk the bytes and the strides of its values, and returns their storage.
  ZipEntry (*open_chunk)(File const& file, StoredPiece& chunk);
  std::uint32_t (*extend_crc)(std::uint32_t crc, void const* data, std::size_t bytes);
  /// What some bytes' CRC adds to that of a whole, in which so many bytes follow them.
  std::uint32_t (*shift_crc)(std::uint32_t crc, Index bytes);
};

/// Its address is null unless the program links `shardlib::torch_files`.
[[gnu::weak]] TorchReader const& linked_torch_reader() asm("shardlib_torch_files");

/// @throws FileError that names `path` and the target, if that is not linked.
TorchReader const& torch_reader_for(Path const& path);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/torch_reader.ipp>
#endif
