#pragma once

#include <shardlib/checkpoint/disk/catalogue.hpp>
#include <shardlib/checkpoint/disk/piece_reader.hpp>
#include <shardlib/checkpoint/disk/staging_folder.hpp>
#include <shardlib/tensor/piece.hpp>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace shardlib::detail {

/// The tensors of a checkpoint or of any safetensors files, and where their pieces are.
class Store {
 public:
  struct Source {
    PieceInFile stored;
    /// The positions of the wanted pieces that it meets.
    std::vector<std::size_t> targets;
  };

  Store(Path const& path, bool every_file) try : path_{readable_path(path)} {
    std::error_code ignored;  // opening it says what is wrong
    if (!std::filesystem::is_directory(path_, ignored)) {
      path_.native().ends_with(".index.json") ? open_indexed(path_) : open_alone(path_);
    } else if (is_checkpoint(path_)) {
      open_checkpoint();
      return;
    } else {
      open_folder(every_file);
    }
    tensors_ = catalogue_.infer_tensors(files_, path_);
    for (std::size_t file = 0; file < files_.size(); ++file) {
      manifest_.values.insert(files_.header(file).notes.begin(), files_.header(file).notes.end());
    }
  } catch (std::bad_alloc const&) {
    throw FileError("the headers of ", quote_path(path),
                    " do not fit in memory. Free some, or check that these are the right files.");
  }

  [[nodiscard]] Path const& path() const { return path_; }
  [[nodiscard]] std::vector<StoredTensor> const& tensors() const { return tensors_; }
  [[nodiscard]] FileSet const& files() const { return files_; }

  /// Where there is none, its `ranks` is zero and its values are the files' metadata.
  [[nodiscard]] Manifest const& manifest() const { return manifest_; }

  /// The same just for the same checkpoint, or for files with the same headers.
  [[nodiscard]] std::string identity() const {
    std::string text = canonical_text(manifest_);
    for (std::size_t i = 0; !has_manifest() && i < files_.size(); ++i)
      text += files_.header(i).checksum;
    return checksum_of(text);
  }

  /// The stored pieces that meet some boxes, which they are sure to cover. No value is read.
  [[nodiscard]] std::vector<Source> locate(StoredTensor const& tensor,
                                           std::span<Piece const> wanted) const {
    std::vector<Box> const boxes = boxes_in(wanted);
    BoxIndex const index{boxes};
    std::vector<Source> sources;
    std::vector<std::vector<PieceInFile>> covering(boxes.size());
    for (PieceInFile const& stored : candidates(tensor, boxes)) {
      require_part_of(files_, tensor, stored);
      std::vector<std::size_t> targets = index.meeting(stored.piece->box);
      for (std::size_t const i : targets) covering[i].push_back(stored);
      if (!targets.empty()) sources.push_back({stored, std::move(targets)});
    }
    for (std::size_t i = 0; i < boxes.size(); ++i)
      require_tiling(files_, path_, tensor, boxes[i], covering[i]);
    return sources;
  }

  /// Fills pieces in host memory, as `dtype`. Pieces that share a chunk should come in order.
  void read(StoredTensor const& tensor, std::span<Piece const> wanted, DType dtype) const {
    require_readable_as(tensor, dtype);
    for (Source const& source : locate(tensor, wanted)) {
      PieceReader reader{files_.open(source.stored.file), *source.stored.piece, tensor.dtype};
      for (std::size_t const i : source.targets) {
        for_each_common_run(
            source.stored.piece->box, wanted[i].box, [&](Index from, Index to, Index count) {
              reader.read({from, from + count}, dtype, advance(wanted[i].data, to, dtype));
            });
      }
    }
  }

  /// Reads row-major elements of the whole tensor.
  void read(StoredTensor const& tensor, Range range, DType dtype, void* values) const {
    read(tensor, pieces_of_part({Box::whole(tensor.shape), values}, range, dtype), dtype);
  }

  void require_readable_as(StoredTensor const& tensor, DType wanted) const {
    if (can_cast(tensor.dtype, wanted)) return;
    throw FileError(quote(tensor.name), " in ", quote_path(path_), " is stored as ",
                    tensor.format_dtype, ", which cannot be read as ", wanted, ". ", casting_rule,
                    ": read it as ", tensor.dtype, '.');
  }

 private:
  [[nodiscard]] bool has_manifest() const { return manifest_.ranks > 0; }

  /// Under a manifest, this opens only the files of the ranks that the layout rule names.
  [[nodiscard]] std::vector<PieceInFile> candidates(StoredTensor const& tensor,
                                                    std::span<Box const> boxes) const {
    if (!has_manifest()) return catalogue_.pieces_of(tensor.name);
    std::set<std::pair<Index, Index>> spans;
    for (Box const& box : boxes) {
      if (box.numel() == 0) continue;
      Range const ranks = manifest_.tensors.at(tensor.name).layout.ranks_of(box, tensor.shape);
      spans.emplace(ranks.begin, ranks.end);
    }
    std::vector<PieceInFile> pieces;
    Index done = 0;
    for (auto const& [begin, end] : spans) {
      auto file = by_rank_.lower_bound(std::max(begin, done));
      for (; file != by_rank_.end() && file->first < end; ++file) {
        if (auto const* const piece = files_.find(file->second, tensor.name))
          pieces.push_back({file->second, piece});
      }
      done = std::max(done, end);
    }
    return pieces;
  }

  void open_checkpoint() {
    manifest_ = read_manifest(path_);
    for (auto const& [name, file] : manifest_.files) {
      if (file.rank) by_rank_.emplace(*file.rank, files_.add(path_ / name, file));
    }
    tensors_.reserve(manifest_.tensors.size());
    for (auto const& [name, entry] : manifest_.tensors) tensors_.push_back(entry.tensor);
  }

  void open_folder(bool every_file) {
    if (auto const index = find_index(path_)) return open_indexed(*index);
    std::vector<std::string> names{std::string{weights_name}};
    if (every_file || !is_present(path_ / weights_name)) names = list_weight_files(path_);
    for (std::string const& name : names) {
      auto const& pieces = files_.header(open_whole(path_ / name)).pieces;
      // Without its manifest, a checkpoint could lack a last shard and still look whole.
      if (has_checksums(pieces) && (name != weights_name || is_present(path_ / manifest_name)))
        read_manifest(path_);
    }
    // PyTorch numbers its files across ranks, and leaves out those that would be empty.
    if (!names.front().starts_with("shard-")) require_whole_series(path_, names);
  }

  static bool has_checksums(std::span<StoredPiece const> pieces) {
    return std::ranges::any_of(pieces, [](auto const& piece) { return !piece.checksums.empty(); });
  }

  void open_alone(Path const& path) {
    if (!has_checksums(files_.header(open_whole(path)).pieces) ||
        rank_of_shard_file(path.filename().native()) < 0)
      return;
    throw FileError(quote_path(path), " is only one shard of a checkpoint. Give its folder.");
  }

  std::size_t open_whole(Path const& path) {
    std::size_t const file = files_.add(path);
    catalogue_.add_all(files_, file);
    return file;
  }

  void open_indexed(Path const& index) {
    // One file has any number of paths, and its header must not be kept for each.
    std::map<std::pair<dev_t, ino_t>, std::size_t> numbers;
    for (auto const& [file, names] : read_index(index)) {
      Path const path = index.parent_path() / file;
      auto const refuse = [&](std::string const& name, std::string_view fault) {
        throw FileError("the index ", quote_path(index), " puts ", quote(name), " in ",
                        quote_path(path), fault, ". Download or copy the whole model again.");
      };
      if (!is_present(path)) refuse(names.front(), ", which is missing");
      auto const [known, is_new] = numbers.try_emplace(File::open(path).identity());
      if (is_new) known->second = files_.add(path);
      std::size_t const number = known->second;
      for (std::string const& name : names) {
        StoredPiece const* const piece = files_.find(number, name);
        piece != nullptr ? catalogue_.add(number, *piece)
                         : refuse(name, ", which does not hold it");
      }
    }
  }

  Path path_;
  FileSet files_;
  /// Sorted by name.
  std::vector<StoredTensor> tensors_;
  Manifest manifest_;
  std::multimap<Index, std::size_t> by_rank_;
  /// Where there is no manifest.
  Catalogue catalogue_;
};

}  // namespace shardlib::detail
