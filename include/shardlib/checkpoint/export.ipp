#pragma once

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/format/model_folder.hpp>
#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/checkpoint/steps/export_steps.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
#include <shardlib/checkpoint/steps/replicas.hpp>

namespace shardlib {

SHARDLIB_BODY void export_weights(AnyGroup const& group, std::filesystem::path const& folder,
                                  State const& state, ExportOptions const& options) {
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

SHARDLIB_BODY void check_export_folder(AnyGroup const& group, std::filesystem::path const& folder) {
  detail::run_export(group.host(), folder,
                     {.prepare = [](auto& staging) { staging.create(detail::weights_name).sync(); },
                      .write = [](detail::File const& file) { file.write(0, " ", 1); },
                      .finish = [](auto& /*staging*/) {}});
}

}  // namespace shardlib
