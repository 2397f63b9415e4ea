// The readers of PyTorch's own files, for either mode. A program that has this file can open them,
// and needs libzip and zlib. Its one definition is weak, so having it twice does no harm.

#include <shardlib/checkpoint/disk/torch_reader.hpp>
#include <shardlib/checkpoint/torch/distributed.hpp>
#include <shardlib/checkpoint/torch/flatten.hpp>

namespace shardlib::detail {

TorchReader const& linked_torch_reader() {
  static constexpr TorchReader reader{read_torch_file, read_distributed, open_chunk, extend_crc,
                                      shift_crc};
  return reader;
}

}  // namespace shardlib::detail
