#pragma once

#include <shardlib/checkpoint/export_steps.hpp>
#include <shardlib/checkpoint/load_plan.hpp>
#include <shardlib/checkpoint/weight_files.hpp>
#include <shardlib/comm/group.hpp>
#include <shardlib/tensor/shard_io.hpp>

#include <filesystem>
#include <string_view>
#include <type_traits>

// Loads and exports a whole model's weights as safetensors. No rank ever holds more than its shards
// and a staging buffer.

namespace shardlib {

struct LoadOptions {
  /// From the file's name to the model's.
  Rename rename{};
  /// The most that one read or one copy moves.
  std::size_t staging_bytes = detail::default_staging_bytes;
};

namespace detail {

template <class Source, class Place>
constexpr bool check_shard_source() {
  static_assert(ShardSource<Source>,
                "shardlib: a source needs `Place`, `shards()`, `begin_access(stream)` and "
                "`end_write(stream)`; see ShardedTensor for a model");
  static_assert(std::is_same_v<typename Source::Place, Place>,
                "shardlib: the source and the group must have the same placement");
  return true;
}

template <class Place>
void load_shards(Group<Place> const& group, LoadPlan const& plan, StreamRef<Place> stream,
                 std::size_t staging_bytes) {
  for (LoadPlan::Match const& match : plan.matches()) {
    auto const read = [&](Range run, void* values) { plan.read(match, run, values); };
    for (Shard const& shard : match.held.shards) {
      write_shard(group, shard, stream, read, staging_bytes);
    }
  }
}

template <class Place>
void export_shards(Group<Place> const& group, ExportPlan const& plan, File const& file,
                   StreamRef<Place> stream, std::size_t staging_bytes) {
  for (ExportPlan::Entry const& entry : plan.entries()) {
    auto const write = [&](Range run, void const* values) {
      plan.write(file, entry, run, values, staging_bytes);
    };
    for (Shard const& shard : entry.held.shards) {
      read_shard(group, shard, stream, write, staging_bytes);
    }
  }
}

}  // namespace detail

/// Collective. Fills every tensor of `source`, each rank reading only what it holds. The values are
/// ready for work on `stream`.
///
/// An error on any rank is thrown on all. Only a read that fails midway leaves `source` changed.
/// @throws FileError for a missing or unexpected name, a dtype that does not convert, different
/// values under tied names, or a cut file.
/// @throws ShapeError for a wrong shape.
template <class Place, class Source>
void load_weights(Group<Place> const& group, Source& source, WeightFiles const& files,
                  LoadOptions const& options, StreamRef<Place> stream) {
  static_assert(detail::check_shard_source<Source, Place>());
  constexpr std::string_view what = "the weights to load";
  HostChannel const host = group.host();
  detail::LoadPlan plan;
  host.together(what, [&] {
    plan = detail::LoadPlan{source.shards(), files, options.rename, options.staging_bytes};
  });
  host.agree(what, plan.description());
  source.begin_access(stream);
  try {
    host.together(what, [&] { detail::load_shards(group, plan, stream, options.staging_bytes); });
  } catch (...) {
    // What is derived from the shards must follow even a partial write.
    detail::ignoring_errors([&] { source.end_write(stream); });
    throw;
  }
  source.end_write(stream);
}

/// The same, on the group's stream.
template <class Place, class Source>
void load_weights(Group<Place> const& group, Source& source, WeightFiles const& files,
                  LoadOptions const& options = {}) {
  shardlib::load_weights(group, source, files, options, group.stream());
}

/// Collective. Writes `folder`/model.safetensors, with the same bytes for any sharding, and returns
/// when it is durable. The folder is made if need be, and every rank must see it.
///
/// An error on any rank is thrown on all, and leaves the folder as it was.
/// @throws FileError if the folder cannot be written, or is not the same one on every rank.
/// @throws MismatchError if ranks differ in the tensors or the options.
template <class Place, class Source>
void export_weights(Group<Place> const& group, Source& source, std::filesystem::path const& folder,
                    ExportOptions const& options, StreamRef<Place> stream) {
  static_assert(detail::check_shard_source<Source, Place>());
  detail::ExportPlan const plan =
      detail::agreed_export_plan(group.host(), source.shards(), options);
  source.begin_access(stream);
  auto const prepare = [&](detail::ExportFolder& staging) {
    detail::prepare_export(staging, plan.layout(), options);
  };
  auto const write = [&](detail::File const& file) {
    detail::export_shards(group, plan, file, stream, options.staging_bytes);
  };
  detail::run_export(group.host(), folder, {prepare, write, &detail::ExportFolder::commit});
}

/// The same, on the group's stream.
template <class Place, class Source>
void export_weights(Group<Place> const& group, Source& source, std::filesystem::path const& folder,
                    ExportOptions const& options = {}) {
  shardlib::export_weights(group, source, folder, options, group.stream());
}

/// Collective. Throws what `export_weights` would if some rank cannot write in `folder`, so that a
/// trainer can fail before it trains. It leaves nothing behind, and does not check for free space.
template <class Place>
void check_export_folder(Group<Place> const& group, std::filesystem::path const& folder) {
  detail::rehearse_export(group.host(), folder);
}

}  // namespace shardlib
