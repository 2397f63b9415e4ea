#pragma once

#include <shardlib/checkpoint/disk/torch_reader.hpp>

namespace shardlib::detail {

SHARDLIB_BODY TorchReader const& torch_reader_for(Path const& path) {
  auto* const linked = &linked_torch_reader;
  if (linked != nullptr) return linked();
  throw FileError(quote_path(path), " looks like the work of torch.save or of ",
                  "torch.distributed.checkpoint, which this program was built without. Link the ",
                  "CMake target shardlib::torch_files, or convert it with `shardlib-ckpt merge`.");
}

}  // namespace shardlib::detail
