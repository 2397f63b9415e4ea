#pragma once

#include <shardlib/checkpoint/entries.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/checkpoint/views.hpp>

#include <filesystem>

namespace shardlib {

/// Collective. Opens files as `TensorFiles{path}` does, but an error on one rank is thrown on all.
TensorFiles open_tensor_files(AnyGroup const& group, std::filesystem::path const& path);

/// Collective. Fills a state from files saved under any layout, each rank reading only what it
/// holds. Block-scaled FP8 that goes into a floating tensor is multiplied by its scales. The values
/// are ready for work on the stream.
///
/// An error on any rank is thrown on all. The state is then unchanged, or, if a value was found
/// damaged midway, refuses all use until a load succeeds.
/// @throws FileError for a missing or unexpected name, a dtype that does not convert, different
/// values under tied names, or a file that is missing, cut or damaged.
/// @throws ShapeError for a wrong shape.
LoadReport load(AnyGroup const& group, TensorFiles const& files, State const& state,
                LoadOptions const& options = {});

/// The same, from a checkpoint, PyTorch's sharded safetensors, a Hugging Face folder or one file.
/// With `shardlib::torch_files` it also takes the files of `torch.save` and of
/// `torch.distributed.checkpoint`.
LoadReport load(AnyGroup const& group, std::filesystem::path const& path, State const& state,
                LoadOptions const& options = {});

namespace detail {

/// `load` for a caller that offers other options. `remedy` ends the error for unmatched names.
LoadReport load_with_remedy(AnyGroup const& group, TensorFiles const& files, State const& state,
                            LoadOptions const& options, std::string_view remedy);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/load.ipp>
#endif
