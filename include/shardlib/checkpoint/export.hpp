#pragma once

#include <shardlib/checkpoint/entries.hpp>
#include <shardlib/checkpoint/steps/export_steps.hpp>
#include <shardlib/checkpoint/steps/replicas.hpp>
#include <shardlib/checkpoint/views.hpp>

#include <filesystem>

namespace shardlib {

/// Every rank gives the same options.
struct ExportOptions {
  /// Small files to write beside the weights, such as config.json.
  SideFiles files{};
  /// Whether a tied tensor is written under all its names. transformers expects only the first.
  bool aliases = false;
  /// The most that one copy or one write moves.
  std::size_t staging_bytes = detail::default_staging_bytes;
};

/// Collective. Writes a Hugging Face folder: `folder`/model.safetensors, with the same bytes for
/// any sharding, and the side files. Values go in its metadata. No rank assembles a tensor. It
/// returns when all is durable. The folder is made if need be, and every rank must see it.
///
/// An error on any rank is thrown on all, and leaves the folder as it was.
/// @throws FileError if the folder cannot be written, or is not the same one on every rank.
/// @throws MismatchError if ranks differ in the tensors or the options.
inline void export_weights(AnyGroup const& group, std::filesystem::path const& folder,
                           State const& state, ExportOptions const& options = {}) {
  constexpr std::string_view what = "the tensors to export";
  HostChannel const host = group.host();
  detail::Listing listing = detail::agreed_listing(what, group, state);
  host.agree(what, options.aliases ? "aliases" : "no aliases");
  detail::agree_on_side_files(host, options.files);
  detail::require_covered(host, listing);
  Values const values = detail::agreed_values(host, listing);
  detail::SafetensorsLayout layout;
  host.together(what, [&] {
    detail::SafetensorsHeader header = detail::plain_header(values);
    for (detail::HeldTensor& tensor : listing.tensors) {
      if (!options.aliases) tensor.names.resize(1);
      for (std::string const& name : tensor.names) {
        header.tensors.push_back(detail::to_store(name, tensor.shape, tensor.stored_dtype));
      }
    }
    layout = detail::lay_out(std::move(header));
  });
  detail::begin_access(group, state);
  detail::require_equal_replicas(group, listing);

  auto const prepare = [&](detail::ExportFolder& staging) {
    detail::prepare_export(staging, layout, options.files);
  };
  auto const write = [&](detail::File const& file) {
    for (detail::HeldTensor const& tensor : listing.tensors) {
      auto const put = [&](Range run, void const* data) {
        for (std::string const& name : tensor.names) {
          detail::write_elements(file, *detail::find_by_name(layout.tensors, name), run,
                                 tensor.dtype, data, options.staging_bytes);
        }
      };
      for (Shard const& shard : tensor.shards) {
        if (shard.primary) detail::read_shard(group, shard, put, options.staging_bytes);
      }
    }
  };
  detail::run_export(host, folder, {prepare, write, &detail::ExportFolder::commit});
}

/// Collective. Throws what `export_weights` would if some rank cannot write in `folder`, so that a
/// trainer can fail before it trains. It leaves nothing behind, and does not check for free space.
inline void check_export_folder(AnyGroup const& group, std::filesystem::path const& folder) {
  detail::run_export(group.host(), folder,
                     {.prepare = [](auto& staging) { staging.create(detail::weights_name).sync(); },
                      .write = [](detail::File const& file) { file.write(0, " ", 1); },
                      .finish = [](auto& /*staging*/) {}});
}

}  // namespace shardlib
