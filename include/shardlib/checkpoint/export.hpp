#pragma once

#include <shardlib/checkpoint/entries.hpp>
#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/checkpoint/views.hpp>
#include <shardlib/core/random.hpp>

#include <filesystem>

namespace shardlib {

/// Every rank gives the same options.
struct ExportOptions {
  /// Small files to write beside the weights, such as config.json.
  SideFiles files{};
  /// Whether a tied tensor is written under all its names. transformers expects only the first.
  bool aliases = false;
  /// About the most memory that a rank takes beside its state.
  std::size_t staging_bytes = detail::default_staging_bytes;
  /// More files, by paths within the folder, as `read_model_files` gives them.
  SideFiles nested_files{};
  /// Replace another model too, with its config and its tokenizer. An earlier export of this one is
  /// always replaced.
  bool replaces_other_model = false;
  /// The most bytes of tensors in one file. A larger tensor gets a file of its own.
  std::uint64_t max_file_bytes = default_max_file_bytes;
};

/// Collective. Writes a Hugging Face folder: the side files, and model.safetensors or else several
/// files with an index. Their bytes are the same for any sharding. Values go in the first one's
/// metadata. Each file has one writer, and no rank assembles a tensor. It returns when all is
/// durable. The folder is made if need be, and every rank must see it.
///
/// An error on any rank is thrown on all, and leaves the folder as it was.
/// @throws FileError if the folder cannot be written, holds another model, or is not the same one
/// on every rank.
/// @throws MismatchError if ranks differ in the tensors or the options.
void export_weights(AnyGroup const& group, std::filesystem::path const& folder, State const& state,
                    ExportOptions const& options = {});

/// Collective. Throws what `export_weights` would if some rank cannot write in `folder`, so that a
/// trainer can fail before it trains. It leaves nothing behind, and does not check for free space.
void check_export_folder(AnyGroup const& group, std::filesystem::path const& folder);

/// Collective. The same, and also throws if the folder holds a model that this export may not
/// replace.
void check_export_folder(AnyGroup const& group, std::filesystem::path const& folder,
                         State const& state, ExportOptions const& options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/export.ipp>
#endif
