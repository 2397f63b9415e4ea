#pragma once

#include <shardlib/checkpoint/steps/load_plan.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/checkpoint/views.hpp>
#include <shardlib/tensor/piece.hpp>

#include <filesystem>
#include <optional>
#include <vector>

namespace shardlib {
namespace detail {

/// One rank's reading. Nothing here is collective.
class Loader {
 public:
  Loader(Store const& store, LoadOptions const& options) : store_{&store}, options_{&options} {}

  /// All that can be known to be wrong before a write.
  void check(LoadPlan::Match const& match) {
    for (Piece const& piece : pieces_of(match.held->shards)) {
      for (auto const& [file, stored] : store_->locate(*match.stored.front(), piece.box)) {
        auto const opened = store_->files().open(file);
        if (std::cmp_less(opened->size(), stored->stored.bytes.end))
          refuse_cut_file(*opened, stored->stored);
      }
      // Each rank compares what it is primary for, so together they compare all.
      for (StoredTensor const* const other : std::span{match.stored}.subspan(1)) {
        if (piece.primary) compare(match, *other, piece.box);
      }
      if (options_->verify_first) stage(match, piece.box, [](Range /*part*/) {});
    }
  }

  void fill(AnyGroup const& group, LoadPlan::Match const& match) {
    DType const dtype = match.held->dtype;
    for (Piece const& piece : pieces_of(match.held->shards)) {
      if (piece.memory != Memory::device) {
        store_->read(*match.stored.front(), piece.box, dtype, piece.data);
        continue;
      }
      stage(match, piece.box, [&](Range part) {
        group.copy(advance(piece.data, part.begin, dtype), staged_.data(), staged_.size());
      });
    }
  }

 private:
  void read(StoredTensor const& tensor, Box const& box, Range part, DType dtype,
            std::vector<std::byte>& buffer) const {
    buffer.resize(bytes_of(part.size(), dtype));
    store_->read(tensor, box, part, dtype, buffer.data());
  }

  void stage(LoadPlan::Match const& match, Box const& box, Callback<void(Range)> use) {
    for_each_piece({0, box.numel()}, match.held->dtype, options_->staging_bytes / 2,
                   [&](Range part) {
                     read(*match.stored.front(), box, part, match.held->dtype, staged_);
                     use(part);
                   });
  }

  void compare(LoadPlan::Match const& match, StoredTensor const& other, Box const& box) {
    StoredTensor const& first = *match.stored.front();
    DType const dtype = first.dtype == other.dtype ? first.dtype : DType::float64;
    for_each_piece({0, box.numel()}, dtype, options_->staging_bytes / 4, [&](Range part) {
      read(first, box, part, dtype, staged_);
      read(other, box, part, dtype, compared_);
      if (std::memcmp(staged_.data(), compared_.data(), staged_.size()) == 0) return;
      auto const byte = std::ranges::mismatch(staged_, compared_).in1 - staged_.begin();
      throw FileError(
          quote(first.name), " and ", quote(other.name), " in ", quote_path(store_->path()),
          " differ at element ",
          box.global_index(first.shape, part.begin + byte / static_cast<Index>(size_of(dtype))),
          ", but both load into the one tensor ", quote(match.held->name()),
          ". Untie them, or drop one with `rename`.");
    });
  }

  Store const* store_;
  LoadOptions const* options_;
  std::vector<std::byte> staged_;
  std::vector<std::byte> compared_;
};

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
    plan = {listing, files.tensors(), files.values(), options, detail::quote_path(files.path())};
    for (auto const& match : plan.matches()) loader.check(match);
    for (auto const& [name, file] : store.manifest().files) {
      if (host.rank() == 0)
        file.rank ? void(detail::open_listed(files.path() / name, file))
                  : void(store.side_file(name));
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
  std::optional<TensorFiles> files;
  group.host().together("the opening of a checkpoint", [&] { files.emplace(path); });
  return shardlib::load(group, files.value(), state,
                        options);  // NOLINT(bugprone-unchecked-optional-access)
}

}  // namespace shardlib
