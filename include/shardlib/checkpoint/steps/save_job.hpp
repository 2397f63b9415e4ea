#pragma once

#include <shardlib/checkpoint/disk/shard_writer.hpp>
#include <shardlib/checkpoint/state.hpp>
#include <shardlib/checkpoint/steps/commit.hpp>
#include <shardlib/checkpoint/steps/save_plan.hpp>
#include <shardlib/storage/staging_folder.hpp>
#include <shardlib/tensor/copier.hpp>

#include <memory>
#include <span>
#include <string>

namespace shardlib::detail {

/// One rank's part in one save. Only the constructor and the calls that take the group are
/// collective, so the rest can run on another thread.
class SaveJob {
 public:
  /// Checks all that can be checked, and makes the staging folder. The shards are then readable.
  SaveJob(AnyGroup const& group, Path const& path, State const& state, SaveOptions const& options);

  /// Writes this rank's files from the state itself.
  void write(AnyGroup const& group) const;

  /// The memory that `snapshot` needs on this rank.
  [[nodiscard]] std::size_t snapshot_bytes() const;

  /// Copies what this rank will write into host memory, and lets go of the state. Tables whose
  /// home is beyond memory would not fit there, so a state that has any is written at once.
  void snapshot(AnyGroup const& group, std::byte* memory);
  void write_snapshot() const;

  /// The staging folder, as this rank sees it.
  [[nodiscard]] Path const& folder() const { return folder_; }

  /// Publishes the checkpoint. Rank 0 calls it once every rank's files are durable.
  void commit();

  /// Collective, after the commit. Each rank deletes its share of the checkpoint that was replaced.
  /// Ranks share that work because it can take a third as long as the writing did.
  void delete_replaced(HostChannel const& host) const;

  /// Removes the staging folder, and so the checkpoint that was replaced or the one that failed.
  void tidy() { staging_.reset(); }

 private:
  using Item = SavePlan::Item;
  using Block = SavePlan::Block;
  /// Writes all of an item.
  using Fill = Callback<void(ShardWriter&, Item const&)>;

  static std::size_t padded_bytes(Box const& box, ListedTensor const& tensor) {
    return round_up<std::size_t>(bytes_of(box.numel(), tensor.dtype), 64);
  }

  /// Has rank 0 make the staging folder, and every rank find it. Its name is random, so finding it
  /// proves that they share a file system.
  void meet_in_folder(HostChannel const& host, Path const& path);

  [[nodiscard]] ShardWriter open(std::string const& name, std::span<Item const> items) const {
    return {folder_ / name, plan_.pieces_in(listing_, items)};
  }

  void write_shard_files(Fill fill) const;
  void write_file(std::string const& name, std::span<Item const> items, Fill fill) const;
  void write_block(ShardWriter& writer, Item const& item, Copier& copier) const;

  /// Whole tensors stream through rank 0. See Note [Streaming].
  void write_whole_file(AnyGroup const& group) const;

  int rank_;
  std::size_t staging_bytes_;
  Listing listing_;
  bool has_homes_ = false;
  SavePlan plan_;
  Draft draft_;
  /// Only rank 0 has one.
  std::unique_ptr<StagingFolder> staging_;
  Path folder_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/save_job.ipp>
#endif
