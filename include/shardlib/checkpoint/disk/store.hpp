#pragma once

#include <shardlib/checkpoint/disk/catalogue.hpp>
#include <shardlib/checkpoint/disk/piece_reader.hpp>
#include <shardlib/checkpoint/disk/staging_folder.hpp>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardlib::detail {

/// The tensors of a checkpoint or of any safetensors files, and where their pieces are.
class Store {
 public:
  Store(Path const& path, bool every_file) : path_{readable_path(path)} {
    std::error_code ignored;  // opening it says what is wrong
    if (!std::filesystem::is_directory(path_, ignored)) {
      path_.native().ends_with(".index.json") ? open_indexed(path_) : void(open_whole(path_));
    } else if (is_checkpoint(path_)) {
      open_checkpoint();
      return;
    } else {
      open_folder(every_file);
    }
    catalogue_.infer_shapes(files_, path_);
    for (auto const& [name, entry] : catalogue_.entries()) tensors_.push_back(entry.tensor);
  }

  [[nodiscard]] Path const& path() const { return path_; }
  [[nodiscard]] std::vector<StoredTensor> const& tensors() const { return tensors_; }
  [[nodiscard]] FileSet const& files() const { return files_; }

  /// Its `ranks` is zero where there is none.
  [[nodiscard]] Manifest const& manifest() const { return manifest_; }

  /// The same just for the same checkpoint, or for files with the same headers.
  [[nodiscard]] std::string identity() const {
    std::string text = canonical_text(manifest_);
    for (std::size_t i = 0; !has_manifest() && i < files_.size(); ++i)
      text += files_.header(i).checksum;
    return checksum_of(text);
  }

  /// The pieces that meet a box, which they are sure to cover. No value is read.
  [[nodiscard]] std::vector<PieceInFile> locate(StoredTensor const& tensor, Box const& box) const {
    if (box.numel() == 0) return {};
    std::vector<PieceInFile> pieces;
    if (has_manifest()) {
      Range const ranks = manifest_.tensors.at(tensor.name).layout.ranks_of(box, tensor.shape);
      for (auto i = by_rank_.lower_bound(ranks.begin); i != by_rank_.end() && i->first < ranks.end;
           ++i) {
        if (auto const* const piece = files_.find(i->second, tensor.name))
          pieces.push_back({i->second, piece});
      }
      require_tiling(files_, path_, tensor, box, pieces);
    } else {
      pieces = catalogue_.entries().at(tensor.name).pieces;
    }
    std::erase_if(pieces,
                  [&](auto const& p) { return intersection(p.piece->box, box).numel() == 0; });
    return pieces;
  }

  /// Reads a box into host memory, as `dtype`.
  void read(StoredTensor const& tensor, Box const& box, DType dtype, void* values) const {
    require_readable_as(tensor, dtype);
    for (auto const& [file, piece] : locate(tensor, box)) {
      PieceReader reader{files_.open(file), *piece, tensor.dtype};
      for_each_common_run(piece->box, box, [&](Index from, Index to, Index count) {
        reader.read({from, from + count}, dtype, advance(values, to, dtype));
      });
    }
  }

  /// Reads the row-major elements `part` of a box.
  void read(StoredTensor const& tensor, Box const& box, Range part, DType dtype,
            void* values) const {
    for (Box const& inner : boxes_of_part(box, part)) {
      read(tensor, inner, dtype, values);
      values = advance(values, inner.numel(), dtype);
    }
  }

  void require_readable_as(StoredTensor const& tensor, DType wanted) const {
    if (can_cast(tensor.dtype, wanted)) return;
    throw FileError(quote(tensor.name), " in ", quote_path(path_), " is stored as ",
                    tensor.format_dtype, ", which cannot be read as ", wanted,
                    ". Only F32, BF16, F16 and F64 convert: ", "read it as ", tensor.dtype, '.');
  }

  /// The content of a file that the manifest lists and that holds no tensors.
  [[nodiscard]] std::string side_file(std::string const& name) const {
    Manifest::FileEntry const& listed = manifest_.files.at(name);
    File const file = open_listed(path_ / name, listed);
    if (file.size() > max_side_file_bytes)
      refuse_large_side_file(file.path().native(), file.size());
    std::string content = file.read_text(0, file.size());
    require_checksum(file.path(), content, listed);
    return content;
  }

 private:
  [[nodiscard]] bool has_manifest() const { return manifest_.ranks > 0; }

  void open_checkpoint() {
    manifest_ = read_manifest(path_);
    for (auto const& [name, file] : manifest_.files) {
      if (file.rank) by_rank_.emplace(*file.rank, files_.add(path_ / name, file));
    }
    for (auto const& [name, entry] : manifest_.tensors) tensors_.push_back(entry.tensor);
  }

  void open_folder(bool every_file) {
    if (is_present(path_ / index_name)) return open_indexed(path_ / index_name);
    std::vector<std::string> names{std::string{weights_name}};
    if (every_file || !is_present(path_ / weights_name)) names = list_weight_files(path_);
    for (std::string const& name : names) {
      auto const& pieces = files_.header(open_whole(path_ / name)).pieces;
      // Without its manifest, a checkpoint could lack a last shard and still look whole.
      bool const is_ours =
          std::ranges::any_of(pieces, [](auto& p) { return !p.checksums.empty(); });
      if (is_ours && (name != weights_name || is_present(path_ / manifest_name)))
        read_manifest(path_);
    }
    // PyTorch numbers its files across ranks, and leaves out those that would be empty.
    if (!names.front().starts_with("shard-")) require_whole_series(path_, names);
  }

  std::size_t open_whole(Path const& path) {
    std::size_t const file = files_.add(path);
    catalogue_.add_all(files_, file);
    return file;
  }

  void open_indexed(Path const& index) {
    for (auto const& [file, names] : read_index(index)) {
      Path const path = index.parent_path() / file;
      auto const refuse = [&](std::string const& name, std::string_view fault) {
        throw FileError("the index ", quote_path(index), " puts ", quote(name), " in ",
                        quote_path(path), fault, ". Download or copy the whole model again.");
      };
      if (!is_present(path)) refuse(names.front(), ", which is missing");
      std::size_t const number = files_.add(path);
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
