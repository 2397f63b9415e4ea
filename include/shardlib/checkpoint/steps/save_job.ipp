#pragma once

#include <shardlib/checkpoint/disk/checkpoint_folder.hpp>
#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
#include <shardlib/checkpoint/steps/guards.hpp>
#include <shardlib/checkpoint/steps/replicas.hpp>
#include <shardlib/checkpoint/steps/save_job.hpp>
#include <shardlib/tensor/redistribute.hpp>

#include <algorithm>
#include <optional>
#include <vector>

namespace shardlib::detail {

/// Says which part of a job saved a checkpoint, unless that was all of it.
inline constexpr char const* part_name = "shardlib.optional.first_rank";

/// Refuses to replace another subgroup's checkpoint. Two stages of a pipeline hold different
/// tensors, so neither's can stand for the other's.
inline void require_same_part(Path const& path, Values const& values) {
  auto const own = values.find(part_name);
  if (own == values.end() || !is_checkpoint(path)) return;
  std::string const other = read_manifest(path).values[part_name];
  if (other == own->second || !other.ends_with(own->second.substr(own->second.find(" of "))))
    return;
  throw FileError(quote_path(path), " was saved by the group of ", other, ", and that of ",
                  own->second, " would replace it. Give each group a folder of its own.");
}

SHARDLIB_BODY SaveJob::SaveJob(AnyGroup const& group, Path const& path, State const& state,
                               SaveOptions const& options)
    : rank_{group.rank()}, staging_bytes_{options.staging_bytes} {
  HostChannel const host = group.host();
  listing_ = agreed_listing("the state to save", group, state);
  require_between_steps(group, listing_, "save");
  require_covered(host, listing_);
  agree_on_side_files(host, options.files);
  draft_.side_files = options.files;
  draft_.manifest = manifest_of(listing_, agreed_values(host, listing_), group.size());
  if (Lineage const& lineage = group.lineage(); group.size() < lineage.job_size()) {
    draft_.manifest.values[part_name] =
        concat("rank ", lineage.job_rank(0), " of ", lineage.job_size());
  }
  host.together("the plan of a save", [&] { plan_ = {listing_, rank_}; });
  draft_.has_whole_file = std::ranges::any_of(listing_.tensors, is_saved_whole);
  draft_.file_counts = host.all_gather("the plan of a save", std::ssize(plan_.shard_files));
  begin_access(group, listing_);
  require_equal_replicas(group, listing_);
  meet_in_folder(host, path);
}

SHARDLIB_BODY void SaveJob::write(AnyGroup const& group) const {
  group.host().together("the writing of a checkpoint", [&] { write_shard_files(&group); });
  if (draft_.has_whole_file) write_whole_file(group);
}

SHARDLIB_BODY std::size_t SaveJob::snapshot_bytes() const {
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < plan_.pieces.size(); ++i) {
    for (Piece const& piece : plan_.pieces[i]) bytes += padded_bytes(piece, listing_.tensors[i]);
  }
  return bytes;
}

SHARDLIB_BODY void SaveJob::snapshot(AnyGroup const& group, std::byte* memory) {
  std::optional<Redistributor> mover;
  if (draft_.has_whole_file) mover.emplace(group, staging_bytes_);
  for (std::size_t i = 0; i < plan_.pieces.size(); ++i) {
    ListedTensor const& tensor = listing_.tensors[i];
    for (Piece& piece : plan_.pieces[i]) {
      if (!is_saved_whole(tensor))
        group.copy(memory, piece.data, bytes_of(piece.box.numel(), tensor.dtype));
      piece = {piece.box, std::exchange(memory, memory + padded_bytes(piece, tensor)),
               tensor.dtype};
    }
    if (mover && is_saved_whole(tensor))
      mover->run(tensor.name(), tensor.shape, tensor.dtype, to_read(tensor, rank_).pieces,
                 tensor.dtype, plan_.pieces[i]);
  }
  group.synchronize();
}

SHARDLIB_BODY void SaveJob::write_snapshot() const {
  write_shard_files(nullptr);
  if (draft_.has_whole_file && rank_ == 0)
    write_file(std::string{weights_name}, plan_.whole_file, nullptr);
}

SHARDLIB_BODY void SaveJob::commit() {
  write_manifest(folder_, draft_);
  staging_->publish(require_only_checkpoint);
}

SHARDLIB_BODY void SaveJob::delete_replaced(HostChannel const& host) const {
  constexpr std::string_view what = "the deletion of an old checkpoint";
  std::string const name = host.broadcast(what, staging_ ? staging_->replaced().filename() : "", 0);
  if (name.empty()) return;
  Path const replaced = folder_.parent_path() / name;
  auto const delete_own = [&] {
    for (std::string const& file : list_folder(replaced)) {
      Index const writer = rank_of_shard_file(file);
      if (writer >= 0 && writer % draft_.manifest.ranks == rank_)
        ::unlink((replaced / file).c_str());
    }
  };
  host.together(what, [&] { ignoring_errors(delete_own); });
}

SHARDLIB_BODY void SaveJob::meet_in_folder(HostChannel const& host, Path const& path) {
  constexpr std::string_view what = "the folder of a checkpoint";
  host.together(what, [&] {
    if (rank_ != 0) return;
    Path const target = resolved(path);
    if (std::error_code ignored; equivalent(target, ".", ignored)) {
      throw FileError(
          quote_path(path),
          " is the working folder, which a save would replace. Use a folder inside it.");
    }
    staging_ = std::make_unique<StagingFolder>(
        target, concat("another save is writing ", quote_path(path),
                       ". Wait for it, or give each job and each group a path of its own."));
    if (is_present(target)) require_only_checkpoint(target);
    require_same_part(path, draft_.manifest.values);
  });
  Path const first = host.broadcast(what, staging_ ? staging_->path() : "", 0);
  host.together(what, [&] {
    if (rank_ != 0) revalidate(path);
    folder_ = rank_ == 0 ? first : resolved(path).parent_path() / first.filename();
    std::string const expected = hidden_beside(resolved(path), saving_mark).filename();
    if (is_present(folder_) && first.filename().native().starts_with(expected)) return;
    throw FileError("the folder ", quote_path(path), " is not the one where rank 0 made ",
                    quote_path(first), ". Give every rank the same folder, on a file system that ",
                    "they share.");
  });
}

SHARDLIB_BODY void SaveJob::write_shard_files(AnyGroup const* group) const {
  for (std::size_t k = 0; k < plan_.shard_files.size(); ++k) {
    write_file(shard_file_name(rank_, static_cast<Index>(k), std::ssize(plan_.shard_files)),
               plan_.shard_files[k], group);
  }
}

SHARDLIB_BODY void SaveJob::write_file(std::string const& name, std::span<Item const> items,
                                       AnyGroup const* group) const {
  ShardWriter writer = open(name, items);
  std::vector<std::byte> staging;
  for (Item const& item : items) {
    ListedTensor const& tensor = listing_.tensors[item.tensor];
    Piece const& piece = plan_.pieces[item.tensor][item.piece];
    for_each_window(tensor, piece.box, [&](Range range) {
      void const* values = advance(piece.data, range.begin, tensor.dtype);
      if (piece.memory == Memory::device) {
        staging.resize(bytes_of(range.size(), tensor.dtype));
        group->copy(staging.data(), values, staging.size());
        values = staging.data();
      }
      writer.write(item.name, range, tensor.dtype, values);
    });
  }
  writer.finish();
}

SHARDLIB_BODY void SaveJob::write_whole_file(AnyGroup const& group) const {
  auto const on_first = [&](auto work) {
    group.host().together("the writing of whole tensors", [&] {
      if (rank_ == 0) work();
    });
  };
  std::unique_ptr<ShardWriter> writer;
  on_first([&] {
    writer = std::make_unique<ShardWriter>(open(std::string{weights_name}, plan_.whole_file));
  });
  Redistributor mover{group, staging_bytes_ / 2};
  std::vector<std::byte> staging;
  for (ListedTensor const& tensor : listing_.tensors) {
    if (!is_saved_whole(tensor)) continue;
    Box const whole = Box::whole(tensor.shape);
    for_each_window(tensor, whole, [&](Range range) {
      staging.resize(rank_ == 0 ? bytes_of(range.size(), tensor.dtype) : 0);
      mover.run(
          tensor.name(), tensor.shape, tensor.dtype, to_read(tensor, rank_).pieces, tensor.dtype,
          pieces_of_part({whole, staging.data(), tensor.dtype}, rank_ == 0 ? range : Range{}));
      on_first([&] {
        for (auto const& name : tensor.names)
          writer->write(name, range, tensor.dtype, staging.data());
      });
    });
  }
  on_first([&] { writer->finish(); });
}

SHARDLIB_BODY void SaveJob::for_each_window(ListedTensor const& tensor, Box const& box,
                                            Callback<void(Range)> visit) const {
  Index const window = ShardWriter::window(tensor.dtype, tensor.stored_dtype, staging_bytes_ / 2);
  for (Index i = 0; i * window < box.numel(); ++i) visit(chunk(box.numel(), window, i));
}

}  // namespace shardlib::detail
