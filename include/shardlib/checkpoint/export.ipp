#pragma once

#include <shardlib/checkpoint/disk/shard_writer.hpp>
#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/checkpoint/steps/export_steps.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
#include <shardlib/checkpoint/steps/guards.hpp>
#include <shardlib/checkpoint/steps/replicas.hpp>

namespace shardlib {

namespace detail {

/// What an export will write.
struct ExportPlan {
  /// Collective.
  ExportPlan(AnyGroup const& group, State const& state, ExportOptions const& options)
      : listing{agreed_listing(what, group, state, /*allows_flat_form=*/false)},
        beside{options.files, options.files.contains(config_name), options.replaces_other_model} {
    HostChannel const host = group.host();
    host.agree(what, options.aliases ? "aliases" : "no aliases");
    agree_on_side_files(host, options.files, options.nested_files);
    require_covered(host, listing);
    Values const values = agreed_values(host, listing);
    host.together(what, [&] {
      SafetensorsHeader header = plain_header(values);
      for (ListedTensor& tensor : listing.tensors) {
        if (!options.aliases) tensor.names.resize(1);
        for (std::string const& name : tensor.names)
          header.tensors.push_back(to_store(name, tensor.shape, tensor.stored_dtype));
      }
      layout = lay_out(std::move(header));
    });
    auto const is_cast = [](ListedTensor const& tensor) {
      return tensor.stored_dtype != tensor.dtype;
    };
    if (auto const cast = std::ranges::find_if(listing.tensors, is_cast);
        cast != listing.tensors.end())
      state_dtype_in_config(beside.files, cast->stored_dtype);
    beside.files.insert(options.nested_files.begin(), options.nested_files.end());
  }

  static constexpr std::string_view what = "the tensors to export";
  Listing listing;
  SafetensorsLayout layout;
  ExportFiles beside;
};

}  // namespace detail

SHARDLIB_BODY void export_weights(AnyGroup const& group, std::filesystem::path const& folder,
                                  State const& state, ExportOptions const& options) {
  detail::ExportPlan const plan{group, state, options};
  detail::begin_access(group, plan.listing);
  detail::require_equal_replicas(group, plan.listing);

  auto const prepare = [&](detail::ExportFolder& staging) {
    detail::prepare_export(staging, plan.layout, plan.beside);
  };
  auto const write = [&](detail::File const& file) {
    Range sample;
    for (ListedTensor const& tensor : plan.listing.tensors) {
      auto const put = [&](Range run, void const* data) {
        for (std::string const& name : tensor.names) {
          detail::HeaderEntry const& stored = *detail::find_by_name(plan.layout.tensors, name);
          detail::write_elements(file, stored, run, tensor.dtype, data, options.staging_bytes);
          auto const first =
              static_cast<Index>(detail::offset_of(stored, run.begin, tensor.stored_dtype));
          if (Index const bytes = std::min<Index>(run.size(), 4096); bytes > sample.size())
            sample = {first, first + bytes};
        }
      };
      TensorInfo const shown = tensor.info();
      for (Piece const& piece : detail::to_read(tensor, group.rank()).pieces) {
        Shard const shard{&shown,      piece.box,    {0, piece.box.numel()}, piece.data,
                          piece.dtype, piece.memory, piece.primary};
        if (shard.primary) detail::read_shard(group, shard, put, options.staging_bytes);
      }
    }
    return sample;
  };
  detail::run_export(group.host(), folder, {prepare, write, &detail::ExportFolder::commit});
}

SHARDLIB_BODY void check_export_folder(AnyGroup const& group, std::filesystem::path const& folder) {
  detail::run_export(group.host(), folder,
                     {.prepare = [](auto& staging) { staging.create(detail::weights_name).sync(); },
                      .write =
                          [](detail::File const& file) {
                            file.write(0, " ", 1);
                            return Range{};
                          },
                      .finish = [](auto& /*staging*/) {}});
}

SHARDLIB_BODY void check_export_folder(AnyGroup const& group, std::filesystem::path const& folder,
                                       State const& state, ExportOptions const& options) {
  check_export_folder(group, folder);
  detail::ExportPlan const plan{group, state, options};
  group.host().together("the folder of an export", [&] {
    if (group.rank() == 0 && !options.replaces_other_model && detail::is_present(folder))
      detail::require_same_model(folder, plan.layout, plan.beside);
  });
}

}  // namespace shardlib
