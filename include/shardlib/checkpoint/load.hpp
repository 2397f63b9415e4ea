#pragma once

#include <shardlib/checkpoint/entries.hpp>
#include <shardlib/checkpoint/steps/load_plan.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/checkpoint/views.hpp>
#include <shardlib/tensor/piece.hpp>

#include <filesystem>
#include <iterator>
#include <memory>
#include <vector>

namespace shardlib {
namespace detail {

/// One rank's reading. Nothing here is collective.
class Loader {
 public:
  Loader(Store const& store, LoadOptions const& options) : store_{&store}, options_{&options} {}

  /// All that can be known to be wrong before a write.
  void check(LoadPlan::Match const& match) {
    StoredTensor const& first = *match.stored.front();
    std::vector<Piece> pieces = pieces_of(match.held->shards);
    for (Store::Source const& source : store_->locate(first, pieces)) {
      auto const file = store_->files().open(source.stored.file);
      TensorInFile const& stored = source.stored.piece->stored;
      if (std::cmp_less(file->size(), stored.bytes.end)) refuse_cut_file(*file, stored);
    }
    if (options_->verify_first) {
      for_each_batch(pieces, first.dtype,
                     [&](auto batch) { stage(first, batch, first.dtype, staged_); });
    }
    // Each rank compares what it is primary for, so together they compare all.
    std::erase_if(pieces, [](Piece const& piece) { return !piece.primary; });
    for (StoredTensor const* const other : std::span{match.stored}.subspan(1))
      compare(match, *other, pieces);
  }

  void fill(AnyGroup const& group, LoadPlan::Match const& match) {
    DType const dtype = match.held->dtype;
    std::vector<Piece> const pieces = pieces_of(match.held->shards);
    if (std::ranges::count(pieces, Memory::device, &Piece::memory) == 0) {
      return store_->read(*match.stored.front(), pieces, dtype);
    }
    for_each_batch(pieces, dtype, [&](std::span<Piece const> batch) {
      std::vector<Piece> const staged = stage(*match.stored.front(), batch, dtype, staged_);
      for (std::size_t i = 0; i < batch.size(); ++i) {
        state_of(group).copy(batch[i].data, staged[i].data, bytes_of(batch[i].box.numel(), dtype));
      }
    });
  }

 private:
  /// Cuts and groups pieces so that each batch, as `dtype`, fits in a buffer. Only if that is the
  /// pieces' own dtype do the batches' addresses mean anything.
  void for_each_batch(std::span<Piece const> pieces, DType dtype,
                      Callback<void(std::span<Piece const>)> visit) const {
    auto const room =
        std::max<Index>(static_cast<Index>(options_->staging_bytes / 4 / size_of(dtype)), 1);
    std::vector<Piece> batch;
    Index used = 0;
    for (Piece const& piece : pieces) {
      for (Range part; part.end < piece.box.numel();) {
        part = {part.end, std::min(piece.box.numel(), part.end + room - used)};
        Piece const start{piece.box, advance(piece.data, part.begin, dtype)};
        std::ranges::copy(pieces_of_part(start, part, dtype), std::back_inserter(batch));
        used = (used + part.size()) % room;
        if (used == 0) visit(std::exchange(batch, {}));
      }
    }
    if (!batch.empty()) visit(batch);
  }

  /// Reads the boxes of a batch into `buffer`, end to end, and returns where they are.
  std::vector<Piece> stage(StoredTensor const& tensor, std::span<Piece const> batch, DType dtype,
                           std::vector<std::byte>& buffer) const {
    std::size_t bytes = 0;
    for (Piece const& piece : batch) bytes += bytes_of(piece.box.numel(), dtype);
    buffer.resize(bytes);
    std::vector<Piece> staged;
    void* next = buffer.data();
    for (Piece const& piece : batch) {
      staged.push_back({piece.box, std::exchange(next, advance(next, piece.box.numel(), dtype))});
    }
    store_->read(tensor, staged, dtype);
    return staged;
  }

  void compare(LoadPlan::Match const& match, StoredTensor const& other,
               std::span<Piece const> pieces) {
    StoredTensor const& first = *match.stored.front();
    DType const dtype = first.dtype == other.dtype ? first.dtype : DType::float64;
    for_each_batch(pieces, dtype, [&](std::span<Piece const> batch) {
      stage(first, batch, dtype, staged_);
      stage(other, batch, dtype, compared_);
      if (std::memcmp(staged_.data(), compared_.data(), staged_.size()) == 0) return;
      Index at = (std::ranges::mismatch(staged_, compared_).in1 - staged_.begin()) /
                 static_cast<Index>(size_of(dtype));
      for (; at >= batch.front().box.numel(); batch = batch.subspan(1))
        at -= batch.front().box.numel();
      throw FileError(quote(first.name), " and ", quote(other.name), " in ",
                      quote_path(store_->path()), " differ at element ",
                      batch.front().box.global_index(first.shape, at),
                      ", but both load into the one tensor ", quote(match.held->name()),
                      ". Untie them, or drop one with `rename`.");
    });
  }

  Store const* store_;
  LoadOptions const* options_;
  std::vector<std::byte> staged_;
  std::vector<std::byte> compared_;
};

/// The metadata of a plain file is there for whoever wants it, and is never unexpected.
inline Values values_for(Listing const& listing, TensorFiles const& files) {
  Values values = files.values();
  if (files.saving_ranks() > 0) return values;
  std::erase_if(values, [&](auto const& value) {
    return std::ranges::count(listing.values, value.first, &HeldValue::name) == 0;
  });
  return values;
}

/// Collective, so that an error on one rank is thrown on all.
inline std::unique_ptr<TensorFiles> open_together(AnyGroup const& group,
                                                  std::filesystem::path const& path) {
  std::unique_ptr<TensorFiles> files;
  group.host().together("the opening of a checkpoint",
                        [&] { files = std::make_unique<TensorFiles>(path); });
  return files;
}

}  // namespace detail

/// Collective. Fills a state from files saved under any layout, each rank reading only what it
/// holds. The values are ready for work on the stream.
///
/// An error on any rank is thrown on all. The state is then unchanged, unless a value was found
/// damaged midway, which the message says and `verify_first` prevents.
/// @throws FileError for a missing or unexpected name, a dtype that does not convert, different
/// values under tied names, or a file that is missing, cut or damaged.
/// @throws ShapeError for a wrong shape.
inline LoadReport load(AnyGroup const& group, TensorFiles const& files, State const& state,
                       LoadOptions const& options = {}) {
  constexpr std::string_view what = "what is loaded";
  HostChannel const host = group.host();
  detail::Store const& store = store_of(files);
  detail::Listing const listing = detail::agreed_listing("the state to load", group, state);
  detail::require_between_steps(group, state, "load");
  detail::LoadPlan plan;
  detail::Loader loader{store, options};
  host.together(what, [&] {
    plan = {listing, files.tensors(), detail::values_for(listing, files), options,
            detail::quote_path(files.path())};
    for (auto const& match : plan.matches()) loader.check(match);
    // A checkpoint that lacks a file is damaged, even if this load has no need of that one.
    for (auto const& [name, file] : store.manifest().files) {
      if (std::cmp_equal(detail::hash_text(name) % host.size(), host.rank()))
        detail::require_listed(files.path() / name, file);
    }
  });
  host.agree(
      what, detail::concat("files with the checksum ", store.identity(), '\n', plan.description()));
  detail::writing(group, state, [&] {
    host.together(what, [&] {
      try {
        for (auto const& match : plan.matches()) loader.fill(group, match);
      } catch (FileError const& error) {
        throw FileError(error.message(),
                        " The state is partly loaded, so do not train on from it.");
      }
    });
    plan.assign_values();
  });
  return plan.report();
}

/// The same, from a checkpoint, PyTorch's sharded safetensors, a Hugging Face folder or one file.
inline LoadReport load(AnyGroup const& group, std::filesystem::path const& path, State const& state,
                       LoadOptions const& options = {}) {
  return shardlib::load(group, *detail::open_together(group, path), state, options);
}

}  // namespace shardlib
