#pragma once

#include <shardlib/checkpoint/disk/shard_writer.hpp>
#include <shardlib/checkpoint/state.hpp>
#include <shardlib/checkpoint/steps/commit.hpp>
#include <shardlib/checkpoint/steps/replicas.hpp>
#include <shardlib/checkpoint/steps/save_plan.hpp>
#include <shardlib/tensor/redistribute.hpp>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace shardlib {

/// Every rank gives the same options.
struct SaveOptions {
  /// Small files to write beside the tensors, such as config.json.
  SideFiles files{};
  /// About the most memory that a rank takes beside its state.
  std::size_t staging_bytes = detail::default_staging_bytes;
};

namespace detail {

/// One rank's part in one save. Only the constructor and the calls that take the group are
/// collective, so the rest can run on another thread.
class SaveJob {
 public:
  /// Checks all that can be checked, and makes the staging folder. The shards are then readable.
  SaveJob(AnyGroup const& group, Path const& path, State const& state, SaveOptions const& options)
      : rank_{group.rank()}, staging_bytes_{options.staging_bytes} {
    HostChannel const host = group.host();
    listing_ = agreed_listing("the state to save", group, state);
    require_between_steps(group, state, "save");
    require_covered(host, listing_);
    agree_on_side_files(host, options.files);
    draft_.side_files = options.files;
    draft_.manifest = manifest_of(listing_, agreed_values(host, listing_), group.size());
    host.together("the plan of a save", [&] { plan_ = {listing_, rank_}; });
    draft_.has_whole_file = std::ranges::any_of(listing_.tensors, is_saved_whole);
    draft_.file_counts = host.all_gather("the plan of a save", std::ssize(plan_.shard_files));
    begin_access(group, state);
    require_equal_replicas(group, listing_);
    meet_in_folder(host, path);
  }

  /// Writes this rank's files from the state itself.
  void write(AnyGroup const& group) const {
    group.host().together("the writing of a checkpoint", [&] { write_shard_files(&group); });
    if (draft_.has_whole_file) write_whole_file(group);
  }

  /// The memory that `snapshot` needs on this rank.
  [[nodiscard]] std::size_t snapshot_bytes() const {
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < plan_.pieces.size(); ++i) {
      for (Piece const& piece : plan_.pieces[i]) bytes += padded_bytes(piece, listing_.tensors[i]);
    }
    return bytes;
  }

  /// Copies what this rank will write into host memory, and lets go of the state.
  void snapshot(AnyGroup const& group, std::byte* memory) {
    std::optional<Redistributor> mover;
    if (draft_.has_whole_file) mover.emplace(group, staging_bytes_);
    for (std::size_t i = 0; i < plan_.pieces.size(); ++i) {
      HeldTensor const& tensor = listing_.tensors[i];
      for (Piece& piece : plan_.pieces[i]) {
        if (!is_saved_whole(tensor))
          state_of(group).copy(memory, piece.data, bytes_of(piece.box.numel(), tensor.dtype));
        piece = {piece.box, std::exchange(memory, memory + padded_bytes(piece, tensor))};
      }
      if (mover && is_saved_whole(tensor))
        mover->run(tensor.name(), tensor.dtype, pieces_of(tensor.shards), plan_.pieces[i]);
    }
    group.synchronize();
  }

  void write_snapshot() const {
    write_shard_files(nullptr);
    if (draft_.has_whole_file && rank_ == 0)
      write_file(std::string{weights_name}, plan_.whole_file, nullptr);
  }

  /// The staging folder, as this rank sees it.
  [[nodiscard]] Path const& folder() const { return folder_; }

  /// On rank 0, once every rank's files are durable.
  void commit() {
    write_manifest(folder_, draft_);
    staging_->publish();
  }

  /// After the commit, deletes this rank's share of the checkpoint that was replaced. That can take
  /// a third as long as writing it did.
  void delete_replaced() const {
    ignoring_errors([&] {
      for (std::string const& name : list_folder(folder_)) {
        Index const writer = rank_of_shard_file(name);
        if (writer >= 0 && writer % draft_.manifest.ranks == rank_)
          ::unlink((folder_ / name).c_str());
      }
    });
  }

  /// Removes the staging folder, and so the checkpoint that was replaced or the one that failed.
  void tidy() { staging_.reset(); }

 private:
  using Item = SavePlan::Item;

  static std::size_t padded_bytes(Piece const& piece, HeldTensor const& tensor) {
    return round_up<std::size_t>(bytes_of(piece.box.numel(), tensor.dtype), 64);
  }

  /// The staging folder's name is random, so finding it proves that a rank sees rank 0's.
  void meet_in_folder(HostChannel const& host, Path const& path) {
    constexpr std::string_view what = "the folder of a checkpoint";
    host.together(what, [&] {
      if (rank_ == 0) staging_ = std::make_unique<StagingFolder>(path);
    });
    Path const first = host.broadcast(what, staging_ ? staging_->path() : "", 0);
    host.together(what, [&] {
      folder_ = rank_ == 0 ? first : resolved(path).parent_path() / first.filename();
      std::string const expected = hidden_beside(resolved(path), saving_mark).filename();
      if (is_present(folder_) && first.filename().native().starts_with(expected)) return;
      throw FileError("the folder ", quote_path(path), " is not the one where rank 0 made ",
                      quote_path(first),
                      ". Give every rank the same folder, on a file system that ", "they share.");
    });
  }

  [[nodiscard]] ShardWriter open(std::string const& name, std::span<Item const> items) const {
    return {folder_ / name, plan_.boxes_of(listing_, items)};
  }

  void write_shard_files(AnyGroup const* group) const {
    for (std::size_t k = 0; k < plan_.shard_files.size(); ++k) {
      write_file(shard_file_name(rank_, static_cast<Index>(k), std::ssize(plan_.shard_files)),
                 plan_.shard_files[k], group);
    }
  }

  /// `group` is needed only for pieces on a device.
  void write_file(std::string const& name, std::span<Item const> items,
                  AnyGroup const* group) const {
    ShardWriter writer = open(name, items);
    std::vector<std::byte> staging;
    for (Item const& item : items) {
      HeldTensor const& tensor = listing_.tensors[item.tensor];
      Piece const& piece = plan_.pieces[item.tensor][item.piece];
      for_each_window(tensor, piece.box, [&](Range range) {
        void const* values = advance(piece.data, range.begin, tensor.dtype);
        if (piece.memory == Memory::device) {
          staging.resize(bytes_of(range.size(), tensor.dtype));
          state_of(*group).copy(staging.data(), values, staging.size());
          values = staging.data();
        }
        writer.write(item.name, range, tensor.dtype, values);
      });
    }
    writer.finish();
  }

  /// Whole tensors stream through rank 0, a window at a time.
  void write_whole_file(AnyGroup const& group) const {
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
    for (HeldTensor const& tensor : listing_.tensors) {
      if (!is_saved_whole(tensor)) continue;
      Box const whole = Box::whole(tensor.shape);
      for_each_window(tensor, whole, [&](Range range) {
        staging.resize(rank_ == 0 ? bytes_of(range.size(), tensor.dtype) : 0);
        mover.run(
            tensor.name(), tensor.dtype, pieces_of(tensor.shards),
            pieces_of_part({whole, staging.data()}, rank_ == 0 ? range : Range{}, tensor.dtype));
        on_first([&] {
          for (auto const& name : tensor.names)
            writer->write(name, range, tensor.dtype, staging.data());
        });
      });
    }
    on_first([&] { writer->finish(); });
  }

  void for_each_window(HeldTensor const& tensor, Box const& box,
                       Callback<void(Range)> visit) const {
    Index const window = ShardWriter::window(tensor.dtype, tensor.stored_dtype, staging_bytes_ / 2);
    for (Index i = 0; i * window < box.numel(); ++i) visit(chunk(box.numel(), window, i));
  }

  int rank_;
  std::size_t staging_bytes_;
  Listing listing_;
  SavePlan plan_;
  Draft draft_;
  /// On rank 0.
  std::unique_ptr<StagingFolder> staging_;
  Path folder_;
};

}  // namespace detail
}  // namespace shardlib
