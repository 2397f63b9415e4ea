#pragma once

#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/disk/checkpoint_folder.hpp>
#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
#include <shardlib/checkpoint/steps/guards.hpp>
#include <shardlib/checkpoint/steps/replicas.hpp>
#include <shardlib/checkpoint/steps/save_job.hpp>
#include <shardlib/checkpoint/steps/stream.hpp>
#include <shardlib/tensor/mover.hpp>

#include <algorithm>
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
  require_unscaled(listing_, "a save");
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
  for (HeldSource const& held : held_sources(listing_)) has_homes_ |= held.status->has_homes;
  begin_access(group, listing_);
  require_equal_replicas(group, listing_);
  meet_in_folder(host, path);
}

SHARDLIB_BODY void SaveJob::write(AnyGroup const& group) const {
  group.host().together("the writing of a checkpoint", [&] {
    Copier copier{group, staging_bytes_ / 2};
    write_shard_files(
        [&](ShardWriter& writer, Item const& item) { write_block(writer, item, copier); });
  });
  if (draft_.has_whole_file) write_whole_file(group);
}

SHARDLIB_BODY std::size_t SaveJob::snapshot_bytes() const {
  if (has_homes_) return 0;
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < plan_.blocks.size(); ++i) {
    for (Block const& block : plan_.blocks[i])
      bytes += padded_bytes(block.box, listing_.tensors[i]);
  }
  return bytes;
}

SHARDLIB_BODY void SaveJob::snapshot(AnyGroup const& group, std::byte* memory) {
  if (has_homes_) return write(group);
  Memory const kind = group.memory() == Memory::device ? Memory::pinned : Memory::host;
  Copier copier{group, staging_bytes_ / 2};
  std::vector<HeldTensor> sharded;
  std::vector<HeldTensor> whole;
  for (std::size_t i = 0; i < plan_.blocks.size(); ++i) {
    ListedTensor const& tensor = listing_.tensors[i];
    if (is_saved_whole(tensor)) {
      sharded.push_back(to_read(tensor, rank_));
      whole.push_back({tensor.name(), tensor.shape, tensor.dtype});
    }
    for (Block& block : plan_.blocks[i]) {
      Piece const copy{block.box, memory, tensor.dtype, kind};
      memory += padded_bytes(block.box, tensor);
      for (Piece const& piece : block.pieces) copier.copy(copy, piece, group.stream(), Reuse::late);
      block.pieces = {copy};
      if (is_saved_whole(tensor)) whole.back().pieces = {copy};
    }
  }
  if (draft_.has_whole_file)
    Mover{group, staging_bytes_ / 2}.move(std::move(sharded), std::move(whole));
  group.synchronize();
}

SHARDLIB_BODY void SaveJob::write_snapshot() const {
  if (has_homes_) return;
  auto const fill = [&](ShardWriter& writer, Item const& item) {
    Piece const& copy = plan_.blocks[item.tensor][item.block].pieces.front();
    writer.write(item.name, {0, copy.box.numel()}, copy.dtype, copy.data);
  };
  write_shard_files(fill);
  if (draft_.has_whole_file && rank_ == 0)
    write_file(std::string{weights_name}, plan_.whole_file, fill);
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

SHARDLIB_BODY void SaveJob::write_shard_files(Fill fill) const {
  for (std::size_t k = 0; k < plan_.shard_files.size(); ++k) {
    write_file(shard_file_name(rank_, static_cast<Index>(k), std::ssize(plan_.shard_files)),
               plan_.shard_files[k], fill);
  }
}

SHARDLIB_BODY void SaveJob::write_file(std::string const& name, std::span<Item const> items,
                                       Fill fill) const {
  ShardWriter writer = open(name, items);
  for (Item const& item : items) fill(writer, item);
  writer.finish();
}

SHARDLIB_BODY void SaveJob::write_block(ShardWriter& writer, Item const& item,
                                        Copier& copier) const {
  ListedTensor const& tensor = listing_.tensors[item.tensor];
  Block const& block = plan_.blocks[item.tensor][item.block];
  Index const window =
      ShardWriter::window(tensor.dtype, tensor.stored_dtype, copier.window_bytes());
  copier.read(block.box, block.pieces, tensor.dtype, window, [&](Range run, void const* values) {
    writer.write(item.name, run, tensor.dtype, values);
  });
}

SHARDLIB_BODY void SaveJob::write_whole_file(AnyGroup const& group) const {
  std::vector<ListedTensor const*> listed;
  std::vector<HeldTensor> held;
  StreamedFile file;
  for (ListedTensor const& tensor : listing_.tensors) {
    if (!is_saved_whole(tensor)) continue;
    DType const stored = tensor.stored_dtype;
    file.push_back({held.size(), tensor.shape, stored, ShardWriter::window(stored, stored, 0)});
    held.push_back(to_read(tensor, rank_));
    listed.push_back(&tensor);
  }
  std::unique_ptr<ShardWriter> writer;
  auto const write_window = [&](Window const& window, std::byte const* values) {
    if (!writer)
      writer = std::make_unique<ShardWriter>(open(std::string{weights_name}, plan_.whole_file));
    for (Window::Part const& part : window.parts) {
      for (std::string const& name : listed[part.tensor]->names)
        writer->write(name, part.elements, file[part.tensor].dtype, values + part.offset);
    }
    if (window.ends_file) writer->finish();
  };
  stream_to_writers(group, std::move(held), {&file, 1}, staging_bytes_, write_window);
}

}  // namespace shardlib::detail
