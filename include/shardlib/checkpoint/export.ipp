#pragma once

#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/disk/weight_writer.hpp>
#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/format/held_codes.hpp>
#include <shardlib/checkpoint/format/safetensors_writer.hpp>
#include <shardlib/checkpoint/format/scaled_tiles.hpp>
#include <shardlib/checkpoint/quantized_rows.hpp>
#include <shardlib/checkpoint/steps/export_steps.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
#include <shardlib/checkpoint/steps/guards.hpp>
#include <shardlib/checkpoint/steps/replicas.hpp>
#include <shardlib/checkpoint/steps/stream.hpp>

namespace shardlib {

namespace detail {

inline std::vector<WeightEntry> weight_entries(Listing const& listing, bool aliases) {
  std::vector<WeightEntry> entries;
  for (std::size_t i = 0; i < listing.tensors.size(); ++i) {
    ListedTensor const& tensor = listing.tensors[i];
    require_packable(tensor);
    for (std::string const& name :
         std::span{tensor.names}.first(aliases ? tensor.names.size() : 1)) {
      if (tensor.row_format) {
        entries.push_back(packed_weight_entry(name, i, tensor.shape, *tensor.row_format));
      } else if (tensor.scaled_tile) {
        std::ranges::move(scaled_weight_entries(name, i, tensor.shape, *tensor.scaled_tile),
                          std::back_inserter(entries));
      } else {
        // Rounding a scale would change every weight of its tile.
        DType const dtype = name.ends_with(scales_suffix) ? tensor.dtype : tensor.stored_dtype;
        entries.push_back({to_store(name, tensor.shape, dtype), {i, tensor.shape, dtype}});
      }
    }
  }
  return entries;
}

/// What an export will write.
struct ExportPlan {
  /// Collective.
  ExportPlan(AnyGroup const& group, Path const& folder, State const& state,
             ExportOptions const& options)
      : listing{agreed_listing(what, group, state, /*allows_flat_form=*/false)},
        beside{options.files, options.files.contains(config_name), options.replaces_other_model} {
    HostChannel const host = group.host();
    host.agree(what, concat(options.aliases ? "aliases" : "no aliases", "\nfiles of ",
                            options.max_file_bytes, " bytes"));
    agree_on_side_files(host, options.files, options.nested_files);
    require_covered(host, listing);
    Values const values = agreed_values(host, listing);
    beside.files.insert(options.nested_files.begin(), options.nested_files.end());
    std::string const config = agreed_config(host, folder, options);
    host.together(what, [&] {
      std::optional<Shape> const view_tile = scaled_tile_of(listing);
      std::vector<WeightEntry> entries = weight_entries(listing, options.aliases);
      std::optional<Shape> const tile = label_held_codes(entries, config, view_tile);
      weights = {std::move(entries), values, options.max_file_bytes, tile};
      if (beside.files.contains(config_name))
        beside.files[config_name] = with_scaling_of(config, weights);
    });
    auto const is_cast = [](ListedTensor const& tensor) {
      return tensor.stored_dtype != tensor.dtype && !tensor.scaled_tile && !tensor.row_format;
    };
    if (auto const cast = std::ranges::find_if(listing.tensors, is_cast);
        cast != listing.tensors.end())
      state_dtype_in_config(beside.files, cast->stored_dtype);
  }

  /// Collective. The model's config, which says what a tensor of bytes may be.
  [[nodiscard]] std::string agreed_config(HostChannel const& host, Path const& folder,
                                          ExportOptions const& options) const {
    if (beside.files.contains(config_name)) return beside.files.at(config_name);
    if (std::ranges::count(listing.tensors, DType::uint8, &ListedTensor::stored_dtype) == 0)
      return {};
    std::string config;
    host.together("the folder's config", [&] {
      if (host.rank() != 0) return;
      WeightPlan const unlabelled{
          weight_entries(listing, options.aliases), {}, options.max_file_bytes};
      config = config_that_stays(folder, unlabelled, beside);
    });
    return host.broadcast("the folder's config", config, 0);
  }

  static constexpr std::string_view what = "the tensors to export";
  Listing listing;
  WeightPlan weights;
  ExportFiles beside;
};

}  // namespace detail

SHARDLIB_BODY void export_weights(AnyGroup const& group, std::filesystem::path const& folder,
                                  State const& state, ExportOptions const& options) {
  detail::ExportPlan const plan{group, folder, state, options};
  detail::begin_access(group, plan.listing);
  detail::require_equal_replicas(group, plan.listing);

  auto const prepare = [&](detail::ExportFolder& staging) {
    detail::prepare_export(staging, plan.weights, plan.beside);
  };
  auto const write = [&](detail::Path const& staged) {
    std::vector<HeldTensor> held;
    for (ListedTensor const& tensor : plan.listing.tensors)
      held.push_back(detail::to_read(tensor, group.rank()));
    detail::WeightWriter writer{plan.weights, staged};
    detail::stream_to_writers(group, std::move(held), plan.weights.streamed(),
                              options.staging_bytes,
                              [&](detail::Window const& window, std::byte const* values) {
                                writer.write(window, values);
                              });
  };
  detail::run_export(group.host(), folder, {prepare, write, &detail::ExportFolder::commit});
}

SHARDLIB_BODY void check_export_folder(AnyGroup const& group, std::filesystem::path const& folder) {
  auto const prepare = [](detail::ExportFolder& staging) { staging.expect_weights({}, 0); };
  auto const write = [&](detail::Path const& staged) {
    group.host().together("the trial of an export", [&] {
      detail::write_small_file(staged / detail::concat("rank-", group.rank()), " ");
    });
  };
  detail::run_export(group.host(), folder, {prepare, write, [](auto& /*staging*/) {}});
}

SHARDLIB_BODY void check_export_folder(AnyGroup const& group, std::filesystem::path const& folder,
                                       State const& state, ExportOptions const& options) {
  check_export_folder(group, folder);
  detail::ExportPlan const plan{group, folder, state, options};
  group.host().together("the folder of an export", [&] {
    if (group.rank() == 0 && !options.replaces_other_model && detail::is_present(folder))
      detail::require_same_model(folder, plan.weights, plan.beside);
  });
}

}  // namespace shardlib
